"""SGLang as the engine: a server of our own on the loopback address, driven over HTTP."""

import asyncio
import contextlib
import json
import os
import secrets
import socket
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
from areal_hex.generator.sglang_server import KEY_VARIABLE
from areal_hex.generator.sglang_weights import FP8_CONFIG, WeightsFile, checksum, rank_tensors
from areal_hex.spec.errors import RunError
from areal_hex.spec.plan import FORESEEN_TOKENS, Generator, generator_reserve_gb
from areal_hex.spec.run import RunFolder
from areal_hex.weights.flat import DTYPES, require_equal
from areal_hex.wire.messages import Response

SERVER = "areal_hex.generator.sglang_server"
HOPPER = (9, 0)
SPARE_TOKENS = 16  # SGLang shortens a response that would come within a few tokens of its cache
ABORT_AGAIN_SECONDS = 0.25
SHARED_MEMORY = ("/dev/shm/sglang_loads_", "/dev/shm/sgl_shm_mq_")


class SglangEngine:
    def __init__(self, run: RunFolder, replica: Generator, device: torch.device, seed: int) -> None:
        self._run, self._replica, self._device, self._seed = run, replica, device, seed
        self._job = run.plan.job
        self._folder = Path(tempfile.mkdtemp())  # the node agent removes its TMPDIR
        dtype, in_fp8 = DTYPES[run.plan.precision], self._job.generation.fp8
        self._file = WeightsFile(run.config.tensors(), dtype, in_fp8, self._folder)
        self.staged = self._file.staged
        self._open: dict[int, set[asyncio.Future[None]]] = {}  # by group, each set by a recall
        # An abort is lost for good if it meets a request that a pause holds back.
        self._pause = asyncio.Lock()
        self._key = secrets.token_hex(32)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._http = aiohttp.ClientSession(
            f"http://127.0.0.1:{self._port}",
            headers={"Authorization": f"Bearer {self._key}"},
            # The server closes idle connections, and a request must never meet a closing one.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None),
        )

    def _flags(self) -> list[str]:
        plan, replica = self._run.plan, self._replica
        flags = {
            "model-path": self._run.model,
            "load-format": "dummy",  # the first update brings every tensor
            "dtype": str(DTYPES[plan.precision]).removeprefix("torch."),
            "host": "127.0.0.1",
            "port": self._port,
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
            "--sleep-on-idle",
            "--enable-priority-scheduling",
            "--schedule-low-priority-values-first",
            "--disable-priority-preemption",
        ]
        return [f"--{name}={value}" for name, value in flags.items()] + switches

    async def start(self) -> None:
        environment = os.environ | {
            KEY_VARIABLE: self._key,
            # Its default rendezvous listens on every interface, whatever --host says.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self._folder}/store",
            # Responses that it prefills again get logits for all their tokens, this many at once.
            "SGLANG_LOGPROB_CHUNK_SIZE": "256",
            # The plan's max_running already fits the cache, which the default would leave idle.
            "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": str(FORESEEN_TOKENS),
            # An evicted request that is aborted returns only what the scheduler has passed on.
            "SGLANG_FORCE_STREAM_INTERVAL": "1",
            "no_proxy": "*",  # it calls itself over HTTP, with the key
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
        if self._device.type == "cpu":
            cores = sorted(os.sched_getaffinity(0))
            binding = "|".join(str(cores[r % len(cores)]) for r in range(self._replica.tp))
            environment |= {
                "SGLANG_USE_CPU_ENGINE": "1",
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
        except TimeoutError:
            raise RunError(f"SGLang did not start within {seconds:g} s") from None
        await self._unlink_shared_memory()
        if info["max_total_num_tokens"] < self._run.plan.context_tokens + SPARE_TOKENS:
            raise RunError(
                f"SGLang found memory for {info['max_total_num_tokens']} tokens, but one sequence "
                f"may need {self._run.plan.context_tokens}; is the pool's memory_gb right?"
            )

    async def _unlink_shared_memory(self) -> None:
        """SGLang would leave its files behind. Once its load was read, all ends hold them open."""
        await self.progress()
        for process in psutil.Process(self._server.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                for mapped in process.memory_maps():
                    if mapped.path.startswith(SHARED_MEMORY):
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

    async def _request(self, path: str, body: dict[str, Any] | None) -> Any:
        async with self._http.request("GET" if body is None else "POST", path, json=body) as reply:
            content = await reply.read()
        if not reply.ok:
            raise RunError(f"SGLang answered {path} with {reply.status}: {content[:300].decode()}")
        return msgspec.json.decode(content) if content else None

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
            "sampling_params": {
                "max_new_tokens": most,
                "temperature": self._job.generation.temperature,
                "top_p": 1.0,
                "top_k": -1,
                "stop_token_ids": self._run.info.stop_tokens,
            },
        }
        # No deadline of its own: the controller's watchdog follows `progress`.
        reply = asyncio.create_task(self._request("/generate", body))
        await asyncio.wait([reply, recall], return_when=asyncio.FIRST_COMPLETED)
        while not reply.done():  # an abort that overtakes its request is ignored
            async with self._pause:
                await self._call("/abort_request", {"rid": name})
            await asyncio.wait([reply], timeout=ABORT_AGAIN_SECONDS)
        tokens, meta = reply.result()["output_ids"], reply.result()["meta_info"]
        if meta["finish_reason"]["type"] == "abort" and not recall.done():
            raise RunError(f"SGLang gave up a response: {meta['finish_reason'].get('message')}")
        logprobs = [entry[0] for entry in meta["output_token_logprobs"]]
        spans = [(slice(s["start"], s["end"]), int(s["version"])) for s in meta["weight_versions"]]
        if not len(tokens) == len(logprobs) == sum(span.stop - span.start for span, _ in spans):
            raise RunError("SGLang returned a token without its log-probability or its version")
        for span, version in spans:
            draft.extend(tokens[span], logprobs[span], version)

    def _expected_checksums(self, digests: dict[str, int]) -> list[dict[str, int]]:
        self.staged.verify(digests)
        self._file.write(self._device)
        shape, tp = self._run.config, self._replica.tp
        return [
            {
                name: checksum(parts, self._device)
                for name, parts in rank_tensors(shape, self._file, tp, rank, self._device)
            }
            for rank in range(tp)
        ]

    async def swap(self, version: int, digests: dict[str, int]) -> float:
        expected = await asyncio.to_thread(self._expected_checksums, digests)
        async with self._pause:
            began = time.monotonic()
            await self._load(version, expected)
            pause = time.monotonic() - began
            # It takes one abort a request, and loses it while those held by the pause move on.
            await asyncio.sleep(ABORT_AGAIN_SECONDS)
        return pause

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
