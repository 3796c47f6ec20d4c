"""Runs the embeddings and the output layer that an adapter has trained whole."""

import copy
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from corral.model.lora import MERGE, AdapterError, Lora, Matrix
from corral.workers.engines.hf.lora.targets import Target, as_tensor

Rows = Sequence[tuple[str, range]]
"""Some rows of a step, each with its adapter's digest."""


class WholeLayers:
    """Gives an adapter's rows the results of its own layers, in place of the model's."""

    def __init__(
        self, embedding: Any, head: Target | None, dtype: torch.dtype, *, is_invariant: bool
    ) -> None:
        self._embedding = embedding
        self._head = head
        self._dtype = dtype
        self._is_invariant = is_invariant
        self.embeddings: dict[str, nn.Module] = {}
        self._heads: dict[str, tuple[Tensor, Tensor | None]] = {}
        self._rows: Rows = []
        self._logit_rows: list[int] | None = None
        self._thread = 0
        self._is_wrapped = False

    def select(self, rows: Rows, logit_rows: list[int] | None) -> None:
        """Say whose rows come next. Without `logit_rows`, all logits are of the one sequence."""
        self._rows = rows
        self._logit_rows = logit_rows
        self._thread = threading.get_ident()

    def measure(self, lora: Lora) -> int:
        """Return the bytes that an adapter's whole layers take. Refuse any of another shape."""
        is_plain = isinstance(self._embedding, nn.Embedding)
        shapes = {
            "embeddings": tuple(self._embedding.weight.shape) if is_plain else None,
            "head": self._head and self._head.shape,
            "head_bias": self._head and self._head.shape[:1],
        }
        for part, matrix in lora.whole.items():
            if shapes[part] is None:
                raise AdapterError(f"the hf engine cannot replace this model's {part}. {MERGE}")
            if matrix.bits.shape != shapes[part]:
                raise AdapterError(
                    f"it has {part} of the shape {matrix.bits.shape}, and the model "
                    f"{shapes[part]}. An adapter cannot add tokens. {MERGE}"
                )
        return sum(matrix.bits.size for matrix in lora.whole.values()) * self._dtype.itemsize

    def add(self, lora: Lora, device: torch.device) -> None:
        def loaded(matrix: Matrix) -> Tensor:
            return as_tensor(matrix).to(device, self._dtype, copy=True)

        tensors = {part: loaded(matrix) for part, matrix in lora.whole.items()}
        if "embeddings" in tensors:
            self.embeddings[lora.digest] = self._embedding_with(tensors["embeddings"])
        if "head" in tensors:
            self._heads[lora.digest] = tensors["head"], tensors.get("head_bias")
        if tensors and not self._is_wrapped:
            self._wrap()

    def remove(self, digest: str) -> None:
        self.embeddings.pop(digest, None)
        self._heads.pop(digest, None)

    def _embedding_with(self, weight: Tensor) -> nn.Module:
        """Return a layer of the model's own class, since some of those scale their result."""
        twin: nn.Module = copy.copy(self._embedding)
        twin._parameters = {"weight": nn.Parameter(weight, requires_grad=False)}
        vars(twin).pop("forward", None)
        return twin

    def _wrap(self) -> None:
        self._is_wrapped = True
        embed = self._embedding.forward
        self._embedding.forward = lambda ids: self._with_embeddings(ids, embed(ids))
        if self._head:
            project = self._head.module.forward
            self._head.module.forward = lambda hidden: self._with_logits(hidden, project(hidden))

    def _with_embeddings(self, token_ids: Tensor, embedded: Tensor) -> Tensor:
        if threading.get_ident() != self._thread:  # Images are encoded beside the steps.
            return embedded
        for digest, rows in self._rows:
            if digest in self.embeddings:
                own = slice(rows.start, rows.stop)
                embedded[..., own, :] = self.embeddings[digest].forward(token_ids[..., own])
        return embedded

    def _with_logits(self, hidden: Tensor, logits: Tensor) -> Tensor:
        for digest, rows in self._rows:
            if digest not in self._heads:
                continue
            places: Sequence[int] = range(hidden.shape[-2])
            if self._logit_rows is not None:
                places = [place for place, row in enumerate(self._logit_rows) if row in rows]
            if places:
                own = slice(places[0], places[-1] + 1)
                inputs = hidden[..., own, :].to(self._dtype)
                logits[..., own, :] = self._linear(inputs, *self._heads[digest])
        return logits

    def _linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self._is_invariant:
            return nn.functional.linear(inputs, weight, bias)
        # Row by row, so that no bit depends on how many tokens are drafted or scored.
        rows = inputs.split(1, dim=-2)
        return torch.cat([nn.functional.linear(row, weight, bias) for row in rows], dim=-2)
