"""Encodes an image by running the stock model up to its language model.

What the language model would have got is read off, so no family needs code of its own.
"""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from corral.errors import InvalidRequest
from corral.model.images import decode_image
from corral.model.tokenizer import find_ids
from corral.workers.engines.device import use_device
from corral.workers.engines.hf.vision.prompt import EncodedImage, Ints, LayerKind

# What an image may change among the language model's inputs.
_UNDERSTOOD = {
    "attention_mask",
    "deepstack_visual_embeds",
    "inputs_embeds",
    "position_ids",
    "visual_pos_masks",
}


class _Reached(Exception):
    """Ends a forward pass at the language model. Its argument is that model's inputs."""


class _Recorder(nn.Module):
    """Stands in for a language model, and has all its attributes."""

    def __init__(self, language_model: nn.Module) -> None:
        super().__init__()
        self.stock = language_model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._modules["stock"], name)

    def forward(self, **inputs: Any) -> None:
        raise _Reached(inputs)


class VisionEncoder:
    """A model's vision part. It shares no state with the model, so another thread may run it."""

    def __init__(self, model: Any, processor: Any) -> None:
        self._processor = processor
        self._device, self._dtype = model.device, model.dtype
        language_model = model.get_decoder()
        self._input_names = inspect.signature(language_model.forward).parameters.keys()
        self._front = _with_stand_in(model.base_model, language_model)
        self._front.config = copy.deepcopy(model.config)
        self._front.config.get_text_config()._attn_implementation = "eager"  # It spells out masks.

    @torch.inference_mode()
    def encode(self, data: bytes, span_ids: list[int]) -> EncodedImage:
        """Encode an image's file, for which a prompt has these tokens."""
        use_device(self._device)
        # With text on both sides, to see how positions go on.
        text = f"a{self._processor.image_token}a"
        inputs = self._processor(text=[text], images=[decode_image(data)], return_tensors="pt")
        if (start := find_ids(span_ids, inputs["input_ids"][0].tolist())) is None:
            raise InvalidRequest(
                "The worker's processor gives this image other tokens than the gateway's. "
                "Install the same version of transformers for both."
            )
        span = slice(start, start + len(span_ids))
        given = self._language_inputs(inputs.to(self._device, self._dtype))
        self._check(given, self._language_inputs({"input_ids": inputs["input_ids"]}))
        ahead = _ahead(given.get("attention_mask"), span)
        types = (name for name in inputs if name.endswith("token_type_ids") and ahead)
        return EncodedImage(
            _embeddings(given, span),
            _positions(given.get("position_ids"), span),
            ahead,
            {name: inputs[name][0, span].cpu().numpy() for name in types},
        )

    def _language_inputs(self, inputs: Any) -> dict[str, Any]:
        try:
            self._front.forward(**inputs, use_cache=False)
        except _Reached as reached:
            return dict(reached.args[0])
        raise _unsupported("does not call its language model")

    def _check(self, with_image: dict[str, Any], without: dict[str, Any]) -> None:
        """Refuse a model that would lose a part of the image on the engine's path."""
        for name in (with_image.keys() & self._input_names) - _UNDERSTOOD:
            one, other = with_image[name], without.get(name)
            if isinstance(one, Tensor) and isinstance(other, Tensor):
                is_same = torch.equal(one, other)
            else:
                is_same = one is other
            if not is_same:
                raise _unsupported(f"passes images to its language model as {name}")


def _with_stand_in(module: Any, language_model: nn.Module) -> Any:
    """Return a copy of the module, with the same weights, that ends at the language model."""
    if module is language_model:
        return _Recorder(module)
    if language_model not in module.modules():
        return module
    twin = copy.copy(module)
    twin._modules = {
        name: _with_stand_in(child, language_model) for name, child in module.named_children()
    }
    return twin


def _embeddings(given: dict[str, Any], span: slice) -> Tensor:
    layers = [given["inputs_embeds"][0]]
    for added in given.get("deepstack_visual_embeds") or ():
        layers.append(torch.zeros_like(layers[0]))
        layers[-1][given["visual_pos_masks"][0]] = added.to(layers[0].dtype)
    return torch.stack([layer[span] for layer in layers]).cpu()


def _positions(positions: Tensor | None, span: slice) -> Ints | None:
    if positions is None or positions.ndim < 3:
        return None
    own: Ints = positions[:, 0, span.start : span.stop + 1].cpu().numpy() - span.start
    if own.min() < 0 or len(set(own[:, -1])) > 1:
        raise _unsupported("gives an image positions that do not follow those of the text")
    return own


def _ahead(masks: Any, span: slice) -> dict[LayerKind, Ints]:
    by_layer_type = masks if isinstance(masks, dict) else {"full": masks, "sliding": masks}
    ahead: dict[LayerKind, Ints] = {}
    for layer_type, mask in by_layer_type.items():
        if isinstance(mask, Tensor) and mask.ndim == 4:
            counts = (mask[0, 0] == 0).triu(1).sum(1).cpu().numpy()
            if counts[: span.start].any() or counts[span.stop - 1 :].any():
                raise _unsupported("lets the text around an image attend both ways")
            if counts.any():
                ahead["sliding" if layer_type.startswith("sliding") else "full"] = counts[span]
    return ahead


def _unsupported(what: str) -> InvalidRequest:
    return InvalidRequest(
        f"The hf engine cannot give this model images: it {what}. Serve it with --engine vllm."
    )
