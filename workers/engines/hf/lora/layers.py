"""Holds the HF engine's loaded adapters, and makes the model's layers apply them."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from corral.model.lora import MERGE, AdapterError, Lora, LoraLayer, short_name
from corral.model.lora_fit import other_shape
from corral.protocol.wire import Adapter
from corral.workers.engines.hf.lora.products import Factors, LoraBatch, Span, Stack
from corral.workers.engines.hf.lora.targets import DTYPES, Target, as_tensor
from corral.workers.engines.hf.lora.whole_layers import WholeLayers
from corral.workers.engines.hf.thread import TensorThread

# A stack is copied when it gains or loses an adapter, and the batch waits for that.
_MOST_IN_STACK = 8


class AdaptedLayers:
    """A model's linear layers, with the adapters that are loaded for them.

    Only the tensor thread changes or applies them, and so never both at once.
    """

    def __init__(
        self,
        targets: dict[str, Target],
        whole: WholeLayers,
        dtype: torch.dtype,
        device: torch.device,
        *,
        is_invariant: bool,
    ) -> None:
        self._targets = targets
        self.whole = whole
        self._is_invariant = is_invariant
        self._dtype = dtype
        self.device = device
        self._stacks: dict[Hashable, list[Stack]] = defaultdict(list)
        """By the layers, ranks and dtype that their adapters have."""
        self._stack_of: dict[str, Stack] = {}
        self._wrapped: set[nn.Module] = set()
        self._batch: LoraBatch | None = None

    def select(
        self, rows: Iterable[tuple[Adapter | None, range]], logit_rows: NDArray[Any] | None = None
    ) -> LoraBatch | None:
        """Make the layers apply each adapter to its rows, until the next call.

        A step of several sequences also says which rows the output layer gets.
        """
        spans, digests = [], []
        for adapter, own in rows:
            if adapter:
                stack = self._stack_of[adapter.digest]
                spans.append(Span(stack, stack.digests.index(adapter.digest), own))
                digests.append((adapter.digest, own))
        self.whole.select(
            digests, logit_rows.tolist() if spans and logit_rows is not None else None
        )
        # The bits of a shared product would depend on who shares it.
        shares = not self._is_invariant
        self._batch = LoraBatch(spans, self.device, shares_products=shares) if spans else None
        return self._batch

    def measure(self, lora: Lora) -> int:
        """Return the bytes that an adapter would take. Refuse one that does not fit the layers."""
        for name, layer in lora.layers.items():
            if not (target := self._targets.get(short_name(name))):
                raise AdapterError(
                    f"the hf engine has no layer {name} to apply it to. Check that it was trained "
                    f"on this model, and changes only its language model. {MERGE}"
                )
            if layer.shape != target.shape:
                raise other_shape(name, layer.shape, target.shape)
        return lora.parameters * self._stored_dtype(lora).itemsize + self.whole.measure(lora)

    def add(self, lora: Lora) -> None:
        dtype = self._stored_dtype(lora)
        ranks = frozenset((short_name(name), layer.rank) for name, layer in lora.layers.items())
        alike = self._stacks[ranks, dtype]
        stack = next((each for each in alike if len(each.digests) < _MOST_IN_STACK), Stack())
        # One module at a time, so that little is held twice.
        for module, layers in self._by_module(lora).items():
            added = self._factors(layers, dtype)
            if stack.digests:
                # An adapter that failed half way may have left entries beyond these.
                stack.factors[module].resize(len(stack.digests), added)
            else:
                stack.factors[module] = added
            self._wrap(module)
        self.whole.add(lora, self.device)
        if not stack.digests:
            alike.append(stack)
        stack.digests.append(lora.digest)
        self._stack_of[lora.digest] = stack

    def remove(self, digest: str) -> None:
        stack = self._stack_of.pop(digest)
        self._batch = None
        self.whole.remove(digest)
        slot, last = stack.digests.index(digest), len(stack.digests) - 1
        for factors in stack.factors.values():
            factors.move(last, slot)
        stack.digests[slot] = stack.digests[last]
        del stack.digests[last]
        # Entries beyond the digests are never read, so it is safe to fail at freeing them.
        with contextlib.suppress(torch.OutOfMemoryError):
            for factors in stack.factors.values():
                factors.resize(last)
        for layout, alike in list(self._stacks.items()):
            alike[:] = (each for each in alike if each.digests)
            if not alike:
                del self._stacks[layout]

    def _stored_dtype(self, lora: Lora) -> torch.dtype:
        """Return the model's dtype, or the adapter's if that is smaller and loses nothing."""
        stated = {each.dtype for layer in lora.layers.values() for each in (layer.a, layer.b)}
        is_exact = self._dtype == torch.float32 and len(stated) == 1
        return DTYPES[stated.pop()] if is_exact else self._dtype

    def _by_module(self, lora: Lora) -> dict[nn.Module, list[tuple[Target, LoraLayer]]]:
        grouped = defaultdict(list)
        pairs = ((self._targets[short_name(name)], layer) for name, layer in lora.layers.items())
        for target, layer in sorted(pairs, key=lambda pair: pair[0].first_column):
            grouped[target.module].append((target, layer))
        return grouped

    def _factors(self, layers: list[tuple[Target, LoraLayer]], dtype: torch.dtype) -> Factors:
        def joined(parts: list[Tensor]) -> Tensor:
            # A copy even of one part, or the whole file would stay in memory.
            return torch.cat(parts).to(self.device, dtype).contiguous()[None]

        scales = [layer.scale for _, layer in layers for _ in range(layer.rank)]
        return Factors(
            down=joined([as_tensor(layer.a) for _, layer in layers]),
            scales=torch.tensor([[scales]], device=self.device),
            ups=[joined([as_tensor(layer.b)[target.order].T]) for target, layer in layers],
            columns=[slice(t.first_column, t.first_column + t.shape[0]) for t, _ in layers],
        )

    def _wrap(self, module: nn.Module) -> None:
        """Make a module add the adapters' products. One that no adapter has named pays nothing."""
        if module in self._wrapped:
            return
        plain = module.forward

        def forward(inputs: Tensor) -> Tensor:
            outputs: Tensor = plain(inputs)
            if self._batch and outputs.ndim == 2:
                self._batch.add(module, inputs, outputs)
            elif self._batch:
                outputs = outputs.contiguous()  # Or flattening would copy it.
                self._batch.add(module, inputs.flatten(0, -2), outputs.flatten(0, -2))
            return outputs

        module.forward = forward
        self._wrapped.add(module)


class HfAdapterStore:
    """Changes the layers' adapters on the tensor thread, between steps."""

    def __init__(self, layers: AdaptedLayers, thread: TensorThread) -> None:
        self._layers, self._thread = layers, thread

    async def measure(self, lora: Lora) -> int:
        return self._layers.measure(lora)

    async def add(self, lora: Lora) -> None:
        try:
            await self._thread.run(self._layers.add, lora)
        except torch.OutOfMemoryError as error:
            raise AdapterError(
                "the device has too little memory. Lower --engine-arg kv_cache_tokens."
            ) from error

    async def remove(self, digest: str) -> None:
        await self._thread.run(self._layers.remove, digest)
