"""The HF engine's --engine-arg keys."""

from typing import Annotated, Literal

import msgspec

from corral.workers.engines.base import convert_engine_args, parse_engine_args

Positive = Annotated[int, msgspec.Meta(gt=0)]


class HfOptions(msgspec.Struct, frozen=True):
    """The values of the keys. Those that vLLM has too have the names that it gives them.

    None stands for a default that depends on the device.
    """

    max_num_seqs: Positive | None = None
    max_num_batched_tokens: Positive | None = None
    block_size: Positive = 8
    kv_cache_tokens: Positive | None = None
    gpu_memory_utilization: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1
    draft_tokens: Annotated[int, msgspec.Meta(ge=0)] = 8
    image_cache_bytes: Positive = 2**30
    language_model_only: bool = False
    attention: Literal["auto", "triton", "torch"] = "auto"
    enforce_eager: bool = False
    async_scheduling: bool | None = None
    batch_invariant: bool = False

    @classmethod
    def parse(cls, pairs: list[str], only: tuple[str, ...] = ()) -> "HfOptions":
        return convert_engine_args(parse_engine_args(pairs), cls, "hf", only)
