"""SGLang as the engine: a server of our own on a private unix socket, driven over HTTP."""

import asyncio
import contextlib
import json
import math
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Awaitable, Sequence
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import psutil
import torch

from areal_hex.generator.draft import Draft
from areal_hex.generator.sglang_server import KEY_VARIABLE, SOCKET
from areal_hex.generator.sglang_weights import FP8_CONFIG, WeightsFile, rank_checksums
from areal_hex.spec.errors import RunError
from areal_hex.spec.plan import FORESEEN_TOKENS, Generator, generator_reserve_gb
from areal_hex.spec.run import RunFolder
from areal_hex.weights.flat import DTYPES, require_equal
from areal_hex.wire.messages import Response

SERVER = "areal_hex.generator.sglang_server"
HOPPER = (9, 0)
SPARE_TOKENS = 16  # SGLang shortens a response that would come within a few tokens of its cache
MOST_CONNECTING = 64  # a unix socket refuses what exceeds its backlog, which may be 128
LONGEST_EVENT_BYTES = 2**26
LOADS_FILE = "/dev/shm/sglang_loads_"


def _take_new_tokens(draft: Draft, meta: dict[str, Any], had: int) -> None:
    """Counted from the end, since the answer to an abort in the queue repeats all that was sent."""
    total, entries = meta["completion_tokens"], meta["output_token_logprobs"]
    first = total - len(entries)
    for span in meta.get("weight_versions", ()):
        if first <= had and span["start"] <= had < span["end"]:
            logprobs, tokens, _ = zip(*entries[had - first : span["end"] - first], strict=True)
            known = [math.nan if value is None else value for value in logprobs]  # JSON has no NaN
            draft.extend(list(tokens), known, int(span["version"]))
            had += len(tokens)
    if had != total:
        raise RunError("SGLang returned a token without its log-probability or its version")


class SglangEngine:
    def __init__(self, run: RunFolder, replica: Generator, device: torch.device, seed: int) -> None:
        self._run, self._replica, self._device, self._seed = run, replica, device, seed
        self._job = run.plan.job
        self._folder = Path(tempfile.mkdtemp())  # the node agent removes its TMPDIR
        dtype, in_fp8 = DTYPES[run.plan.precision], self._job.generation.fp8
        self._file = WeightsFile(run.config.tensors(), dtype, in_fp8, self._folder)
        self.staged = self._file.staged
        self._open: dict[int, set[asyncio.Future[None]]] = {}  # by group, each set by a recall
        self._key = secrets.token_hex(32)
        self._connecting = asyncio.Semaphore(MOST_CONNECTING)
        self._http = aiohttp.ClientSession(
            "http://sglang",
            headers={"Authorization": f"Bearer {self._key}"},
            # The server closes idle connections, and a request must never meet a closing one.
            connector=aiohttp.UnixConnector(str(self._folder / SOCKET), limit=0, force_close=True),
            read_bufsize=LONGEST_EVENT_BYTES,
            timeout=aiohttp.ClientTimeout(total=None),
        )

    def _flags(self) -> list[str]:
        plan, replica = self._run.plan, self._replica
        flags = {
            "model-path": self._run.model,
            "load-format": "dummy",  # the first update brings every tensor
            "dtype": str(DTYPES[plan.precision]).removeprefix("torch."),
            "device": self._device.type,
            "tp-size": replica.tp,
            "max-running-requests": replica.max_running,
            "max-total-tokens": replica.kv_tokens + SPARE_TOKENS,
            "random-seed": self._seed % 2**31,
            "retraction-policy": "priority",
            "grammar-backend": "none",
            "log-level": "error",  # at `info` it prints its key
        }
        if self._job.generation.fp8:
            flags["json-model-override-args"] = json.dumps({"quantization_config": FP8_CONFIG})
        if self._device.type == "cuda":
            if torch.cuda.get_device_capability() != HOPPER:
                flags["fp8-gemm-backend"] = "triton"  # on Blackwell, DeepGEMM repacks the scales
            memory = plan.cluster.pools[replica.pool].gpu.memory_gb
            reserve = generator_reserve_gb(
                memory, plan.shape, plan.precision, replica.tp, self._job.generation.fp8
            )
            flags["mem-fraction-static"] = round(1 - reserve / memory, 3)
            flags["cuda-graph-max-bs-decode"] = replica.max_running  # its default goes by the card
            flags["moe-runner-backend"] = "triton"  # the others reorder the experts' weights
        else:
            flags["attention-backend"] = "torch_native"
        switches = [
            "--skip-tokenizer-init",
            "--skip-server-warmup",  # which needs a port
            "--incremental-streaming-output",
            "--sleep-on-idle",
            "--enable-priority-scheduling",
            "--schedule-low-priority-values-first",
            "--disable-priority-preemption",
        ]
        return [f"--{name}={value}" for name, value in flags.items()] + switches

    async def start(self) -> None:
        environment = os.environ | {
            KEY_VARIABLE: self._key,
            "TMPDIR": str(self._folder),  # where its inner sockets are, which unpickle
            "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0",  # an open port that only pipelines need
            # Its default rendezvous listens on every interface, whatever --host says.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self._folder}/store",
            # Responses that it prefills again get logits for all their tokens, this many at once.
            "SGLANG_LOGPROB_CHUNK_SIZE": "256",
            # The plan's max_running already fits the cache, which the default would leave idle.
            "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": str(FORESEEN_TOKENS),
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_RAS_ENABLE": "0",  # a status port
        }
        if self._device.type == "cpu":
            cores = sorted(os.sched_getaffinity(0))
            binding = "|".join(str(cores[r % len(cores)]) for r in range(self._replica.tp))
            environment |= {
                "SGLANG_USE_CPU_ENGINE": "1",
                "SGLANG_NCCL_SO_PATH": os.devnull,  # or it would use the one that torch brings
                "TORCHDYNAMO_DISABLE": "1",
                "PYTHONWARNINGS": "ignore",
            }
            if self._replica.tp > 1:
                environment["SGLANG_CPU_OMP_THREADS_BIND"] = binding
        self._server = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", SERVER, *self._flags()),
            env=environment,
            stdin=asyncio.subprocess.DEVNULL,
        )
        seconds = self._job.timeouts.start_seconds
        try:
            async with asyncio.timeout(seconds):
                info = await self._first_answer()
                warm_up = {"input_ids": [0] * 3, "sampling_params": {"max_new_tokens": 3}}
                await self._request("/generate", warm_up)  # which compiles kernels
                await self._request("/freeze_gc", {})
        except TimeoutError:
            raise RunError(f"SGLang did not start within {seconds:g} s") from None
        await self._unlink_loads_file()
        if info["max_total_num_tokens"] < self._run.plan.context_tokens + SPARE_TOKENS:
            raise RunError(
                f"SGLang found memory for {info['max_total_num_tokens']} tokens, but one sequence "
                f"may need {self._run.plan.context_tokens}; is the pool's memory_gb right?"
            )

    async def _unlink_loads_file(self) -> None:
        """SGLang would leave it behind. Once its load was read, both ends hold it open."""
        await self.progress()
        for process in psutil.Process(self._server.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                for mapped in process.memory_maps():
                    if mapped.path.startswith(LOADS_FILE):
                        Path(mapped.path).unlink(missing_ok=True)

    async def _first_answer(self) -> Any:
        while self._server.returncode is None:
            with contextlib.suppress(aiohttp.ClientConnectionError):
                async with self._http.get("/ready") as reply:
                    if reply.ok:
                        return await self._call("/server_info")
            await asyncio.sleep(0.25)
        raise RunError(
            f"the SGLang server exited with code {self._server.returncode} as it started"
        )

    async def run(self) -> None:
        raise RunError(f"the SGLang server exited with code {await self._server.wait()}")

    async def _send(self, path: str, body: dict[str, Any] | None) -> aiohttp.ClientResponse:
        async with self._connecting:
            reply = await self._http.request("GET" if body is None else "POST", path, json=body)
        if not reply.ok:
            raise RunError(f"SGLang answered {path} with {reply.status}: {await reply.text():.300}")
        return reply

    async def _request(self, path: str, body: dict[str, Any] | None) -> Any:
        async with await self._send(path, body) as reply:
            return await reply.json() if reply.content_type == "application/json" else None

    async def _call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        seconds = self._job.timeouts.stall_seconds
        try:
            return await asyncio.wait_for(self._request(path, body), seconds)
        except TimeoutError:
            raise RunError(f"SGLang did not answer {path} within {seconds:g} s") from None

    def generate(
        self, group: int, prompt: list[int], deadline: int, drafts: Sequence[Draft]
    ) -> list[Awaitable[Response]]:
        """One request a response, so that each is graded as it ends."""
        recalls = [asyncio.get_running_loop().create_future() for _ in drafts]
        self._open.setdefault(group, set()).update(recalls)
        # Requests that are prefilled in one batch share nothing, so one token goes ahead of the
        # rest and leaves the prompt in the radix cache.
        ahead = asyncio.create_task(self._extend(drafts[0], 1, prompt, deadline, recalls[0]))

        async def finish(draft: Draft, recall: asyncio.Future[None]) -> Response:
            await ahead
            await self._extend(draft, draft.room, prompt, deadline, recall)
            self._open[group].remove(recall)
            if not self._open[group]:
                del self._open[group]
            return draft.response(recall.done())

        return [finish(*pair) for pair in zip(drafts, recalls, strict=True)]

    def recall(self, group: int) -> None:
        for recall in self._open.get(group, ()):
            if not recall.done():
                recall.set_result(None)

    async def _extend(
        self,
        draft: Draft,
        most: int,
        prompt: list[int],
        deadline: int,
        recall: asyncio.Future[None],
    ) -> None:
        if recall.done() or not draft.room:
            return
        name = secrets.token_hex(16)
        body = {
            "rid": name,
            "input_ids": [*prompt, *draft.tokens],
            "priority": deadline,
            "return_logprob": True,
            "stream": True,
            "sampling_params": {
                "max_new_tokens": most,
                "temperature": self._job.generation.temperature,
                "top_p": 1.0,
                "top_k": -1,
                "stop_token_ids": self._run.info.stop_tokens,
            },
        }
        # No deadline of its own: the controller's watchdog follows `progress`.
        reading = asyncio.create_task(self._stream(body, draft))
        await asyncio.wait([reading, recall], return_when=asyncio.FIRST_COMPLETED)
        if not reading.done():
            await self._call("/abort_request", {"rid": name})
        ending = (await reading)["finish_reason"]
        if ending["type"] == "abort" and not recall.done():
            raise RunError(f"SGLang gave up a response: {ending.get('message')}")

    async def _stream(self, body: dict[str, Any], draft: Draft) -> Any:
        """Extend the draft until the request ends, and return what SGLang says of it then."""
        before = len(draft.tokens)
        async with await self._send("/generate", body) as reply:
            async for line in reply.content:
                if not line.startswith(b"data: {"):
                    continue
                event = msgspec.json.decode(line.removeprefix(b"data: "))
                if not (meta := event.get("meta_info")):
                    raise RunError(f"SGLang refused a request: {event['error']['message']}")
                _take_new_tokens(draft, meta, len(draft.tokens) - before)
                if meta["finish_reason"]:
                    return meta
        raise RunError("SGLang broke off a response")

    def _expected_checksums(self, digests: dict[str, int]) -> list[dict[str, int]]:
        self.staged.verify(digests)
        self._file.write(self._device)
        shape, tp = self._run.config, self._replica.tp
        return [rank_checksums(shape, self._file, tp, rank, self._device) for rank in range(tp)]

    async def swap(self, version: int, digests: dict[str, int]) -> float:
        expected = await asyncio.to_thread(self._expected_checksums, digests)
        began = time.monotonic()
        await self._load(version, expected)
        return time.monotonic() - began

    async def _load(self, version: int, expected: list[dict[str, int]]) -> None:
        # `retract` keeps requests open and drops their cache, which they rebuild on continuing.
        await self._call("/pause_generation", {"mode": "retract"})
        await self._call(
            "/update_weights_from_disk",
            {
                "model_path": str(self._folder),
                "load_format": "safetensors",
                "weight_version": str(version),
                "flush_cache": True,
            },
        )
        # SGLang skips names that it does not know and still reports success.
        ranks = (await self._call("/weights_checker", {"action": "checksum"}))["ranks"]
        found = {rank["parallelism_info"][0]["tp_rank"]: rank["checksums"] for rank in ranks}
        for rank, wanted in enumerate(expected):
            require_equal({name: int(text, 16) for name, text in found[rank].items()}, wanted)
        await self._call("/continue_generation", {"torch_empty_cache": False})

    async def progress(self) -> object:
        loads = (await self._call("/v1/loads"))["loads"]
        return [load.get("num_used_tokens") for load in loads]
