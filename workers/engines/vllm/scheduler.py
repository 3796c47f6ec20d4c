"""Extends vLLM's scheduler, in its engine core, so that it takes Corral's grammars and stop ids.

This is no public interface of vLLM's, which is why Corral bounds vLLM's version.
"""

import functools
import logging
import os
import tempfile
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch
from llguidance.numpy import allocate_token_bitmask
from msgspec.structs import replace
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.request import RequestStatus
from vllm.v1.structured_output.request import StructuredOutputRequest

from corral.protocol.profile import Profile
from corral.protocol.wire import Submit
from corral.workers.engines.vllm.grammar import RequestGrammar
from corral.workers.sampling.grammar import Grammars

_GRAMMAR_ARGUMENT = "corral_grammar"

# vLLM warns that another scheduler may be slower. Ours extends the one that it would have used.
logging.getLogger("vllm.config.scheduler").addFilter(
    lambda record: "custom scheduler class" not in str(record.msg)
)


def grammar_arguments(submit: Submit) -> dict[str, Any]:
    """Return the `extra_args` that hold a request to the submit's grammar."""
    return {_GRAMMAR_ARGUMENT: msgspec.msgpack.encode(replace(submit, prompt_ids=[]))}


@contextmanager
def extended_scheduler(config: Any, profile: Profile) -> Iterator[None]:
    """Make an engine that starts with this config, within the block, use our scheduler."""
    # In a file, because vLLM sends its config to every rank, and a profile holds a tokenizer.
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        file.write(msgspec.json.encode(profile))
        file.flush()
        stock = config.scheduler_config.get_scheduler_cls()
        config.scheduler_config.scheduler_cls = functools.partial(_create, stock, file.name)
        yield


def _create(stock: type, profile_path: str, **arguments: Any) -> Any:
    profile = msgspec.json.decode(Path(profile_path).read_bytes(), type=Profile)
    vocab_size = arguments["vllm_config"].model_config.get_vocab_size()
    backend = arguments["structured_output_manager"].backend = _Backend(profile, vocab_size)

    class Scheduler(stock):  # type: ignore[misc]
        def add_request(self, request: Any) -> None:
            if params := request.sampling_params:
                # `min_tokens` holds these off, and vLLM adds its own end tokens to them.
                params.all_stop_token_ids.intersection_update(params.stop_token_ids)
                if encoded := (params.extra_args or {}).pop(_GRAMMAR_ARGUMENT, None):
                    backend.constrain(request, msgspec.msgpack.decode(encoded, type=Submit))
            super().add_request(request)

    return Scheduler(**arguments)


class _Backend:
    """Compiles grammars beside the running steps. vLLM 0.32 also asks it for the bitmask."""

    def __init__(self, profile: Profile, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._grammars = Grammars(profile, vocab_size)
        self._compilers = ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 2))

    def constrain(self, request: Any, submit: Submit) -> None:
        """Give a request its grammar. vLLM schedules it once that has compiled."""
        report = functools.partial(setattr, weakref.proxy(request), "stop_reason")
        structured = StructuredOutputRequest(StructuredOutputsParams(grammar=submit.grammar))
        structured.reasoning_ended = True  # The grammar covers the reasoning too.
        structured.grammar = self._compilers.submit(RequestGrammar, self._grammars, submit, report)
        request.structured_output_request = structured
        request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR

    def allocate_token_bitmask(self, rows: int) -> torch.Tensor:
        return torch.from_numpy(allocate_token_bitmask(rows, self._vocab_size))

    def destroy(self) -> None:
        self._compilers.shutdown(cancel_futures=True)
