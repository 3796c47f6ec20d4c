"""Puts the embeddings of images into the rows of a forward pass."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from corral.workers.engines.hf.vision.prompt import PromptImages


class ImageRows:
    """The rows of one forward pass that belong to images."""

    def __init__(self, runs: Iterable[tuple[PromptImages, int, int, int]]) -> None:
        """Each run is a sequence's images, a range of its tokens, and the row of the first."""
        self._parts = [
            (slice(row + place.start, row + place.stop), image.embeddings[:, own])
            for images, start, end, row in runs
            for image, place, own in images.within(start, end)
        ]

    def insert(self, embeddings: Tensor) -> Tensor:
        """Write the images over their rows of [tokens, width]."""
        for rows, layers in self._parts:
            embeddings[rows] = layers[0]
        return embeddings

    @contextlib.contextmanager
    def given_to(self, model: Any) -> Iterator[None]:
        """Within the block, the model's language model gets the images."""
        with contextlib.ExitStack() as hooks:
            if self._parts:
                register = model.get_decoder().register_forward_pre_hook
                hooks.enter_context(register(self._with_images, with_kwargs=True))
            yield

    def _with_images(self, _module: Any, arguments: Any, inputs: dict[str, Any]) -> Any:
        embeddings = self.insert(inputs["inputs_embeds"][0].clone())
        inputs = inputs | {"inputs_embeds": embeddings[None]}
        later = torch.cat([layers[1:] for _, layers in self._parts], dim=1)
        if len(later):
            is_image = torch.zeros(1, len(embeddings), dtype=torch.bool, device=embeddings.device)
            for rows, _ in self._parts:
                is_image[:, rows] = True
            inputs |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": list(later)}
        return arguments, inputs
