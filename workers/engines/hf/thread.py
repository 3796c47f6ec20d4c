"""The one thread on which an engine touches tensors."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class TensorThread:
    """Runs all of an engine's tensor work on one thread.

    Loading uses it too: a second thread would bring a second OpenMP pool, and slow both.
    """

    def __init__(self, threads: int | None) -> None:
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="engine")
        if threads:
            self._executor.submit(torch.set_num_threads, threads)

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(
            self._executor, function, *arguments
        )
