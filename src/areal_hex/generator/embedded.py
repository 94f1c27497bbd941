"""The embedded engine: light enough for a laptop, on a CPU or one GPU."""

import asyncio
import functools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

import torch

from areal_hex.generator.batcher import Batcher, Prompt, Request
from areal_hex.generator.decoder import Decoder
from areal_hex.generator.draft import Draft
from areal_hex.spec.plan import Generator
from areal_hex.spec.run import RunFolder
from areal_hex.weights.flat import DTYPES, FlatWeights, size_of
from areal_hex.wire.messages import Response


class EmbeddedEngine:
    def __init__(self, run: RunFolder, replica: Generator, device: torch.device, seed: int) -> None:
        plan, shapes = run.plan, run.config.tensors()
        buffer = torch.empty(size_of(shapes), dtype=DTYPES[plan.precision])
        if device.type == "cuda":  # torch's own pinned memory comes in powers of two
            torch.cuda.check_error(
                torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)
            )
        self.staged = FlatWeights(shapes, buffer)
        decoder = Decoder(run.config, plan, replica, device)
        self._weights = decoder.weights
        random = torch.Generator(device).manual_seed(seed)
        self._batcher = Batcher(decoder, replica.max_running, plan.job, random)
        self._prompts: WeakValueDictionary[tuple[int, int], Prompt] = WeakValueDictionary()
        # One thread takes both decoding steps and swaps, so a swap falls between two tokens.
        self._thread = ThreadPoolExecutor(1)
        self._has_work = asyncio.Event()

    async def start(self) -> None:
        pass

    async def run(self) -> None:
        while await self._has_work.wait():
            self._has_work.clear()
            while await asyncio.wrap_future(self._thread.submit(self._batcher.step)):
                pass

    def generate(
        self, group: int, prompt: list[int], deadline: int, drafts: Sequence[Draft]
    ) -> list[asyncio.Future[Response]]:
        loop = asyncio.get_running_loop()
        results: list[asyncio.Future[Response]] = [loop.create_future() for _ in drafts]

        def finish(result: asyncio.Future[Response], response: Response) -> None:
            loop.call_soon_threadsafe(result.set_result, response)

        shared = self._prompts.setdefault((group, deadline), Prompt(group, deadline, prompt))
        requests = [
            Request(shared, draft, functools.partial(finish, result))
            for draft, result in zip(drafts, results, strict=True)
        ]
        self._thread.submit(self._batcher.add, requests)
        self._has_work.set()
        return results

    def recall(self, group: int) -> None:
        self._thread.submit(self._batcher.recall, group)

    async def swap(self, version: int, digests: dict[str, int]) -> float:
        await asyncio.to_thread(self.staged.verify, digests)
        await asyncio.to_thread(self._weights.prepare, self.staged)
        return await asyncio.wrap_future(self._thread.submit(self._swap, version))

    def _swap(self, version: int) -> float:
        began = time.monotonic()
        self._weights.swap()
        self._batcher.restart(version)
        return time.monotonic() - began

    async def progress(self) -> object:
        return self._batcher.passes
