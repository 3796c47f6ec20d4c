"""Gives vLLM a prompt whose images the gateway has already expanded."""

import asyncio
from typing import Any

from cachetools import LRUCache
from vllm.multimodal.cache.base import MultiModalCache
from vllm.multimodal.inputs import PlaceholderRange

from corral.errors import InvalidRequest
from corral.model.images import decode_image
from corral.model.tokenizer import find_ids
from corral.protocol.wire import Image, Submit

_CACHE_BYTES = 2**30


def can_see(llm: Any) -> bool:
    config = llm.model_config
    return bool(
        config.supports_multimodal_inputs and config.multimodal_config.get_limit_per_prompt("image")
    )


class Images:
    """Has vLLM process each image by itself. Given the whole prompt, it would expand it again."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        # vLLM processes one at a time, and those that wait should not hold their pixels.
        self._one_at_a_time = asyncio.Lock()
        self._processed = LRUCache[tuple[str, str], Any](_CACHE_BYTES, getsizeof=_size)

    async def process(self, submit: Submit) -> dict[str, Any]:
        """Return the arguments of `mm_input` for a submit's images."""
        items, hashes, places = [], [], []
        # Hits first, or in a chat that outgrows the cache each image would push out the next.
        hits = [self._processed.get((submit.cache_salt, image.digest)) for image in submit.images]
        for image, hit in zip(submit.images, hits, strict=True):
            alone = hit or await self._process_one(image, submit.cache_salt)
            items += alone["mm_kwargs"]["image"]
            hashes += alone["mm_hashes"]["image"]
            places.append(_place(image, submit.prompt_ids, alone))
        arguments = {"mm_kwargs": items, "mm_hashes": hashes, "mm_placeholders": places}
        return {name: {"image": each} for name, each in arguments.items()}

    async def _process_one(self, image: Image, salt: str) -> Any:
        async with self._one_at_a_time:
            if alone := self._processed.get((salt, image.digest)):
                return alone
            prompt = {
                "prompt_token_ids": [image.placeholder_id],
                "multi_modal_data": {"image": [await asyncio.to_thread(decode_image, image.data)]},
                "multi_modal_uuids": {"image": [f"{salt} {image.digest}"]},
            }
            # The cache that is skipped assumes that every request reaches the engine core.
            (alone,) = await self._llm.renderer.render_cmpl_async([prompt], skip_mm_cache=True)
            self._processed[salt, image.digest] = alone
            return alone


def _size(alone: Any) -> int:
    return min(int(MultiModalCache.get_item_size(alone["mm_kwargs"])), _CACHE_BYTES)


def _place(image: Image, token_ids: list[int], alone: Any) -> Any:
    """Move vLLM's range for an image to the image's span, and cut off the text around that."""
    (own,) = alone["mm_placeholders"]["image"]
    found = find_ids(token_ids[image.start : image.end], list(alone["prompt_token_ids"]))
    if found is not None:
        first = max(own.offset, found)
        last = min(own.offset + own.length, found + image.end - image.start)
        kept = slice(first - own.offset, last - own.offset)
        is_embed = None if own.is_embed is None else own.is_embed[kept]
        place = PlaceholderRange(image.start + first - found, last - first, is_embed)
        if place.get_num_embeds() == own.get_num_embeds():
            return place
    raise InvalidRequest(
        "vLLM gives this image other tokens than the model's processor does. Set an image's size "
        "in the checkpoint's preprocessor_config.json, and not by --engine-arg."
    )
