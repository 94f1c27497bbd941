"""Starts SGLang's own server, with its key off the command line and a few hooks in its registry.

They move it to a unix socket, and make it stream in batches that lose nothing.
"""

import dataclasses
import multiprocessing
import os
import runpy
import socket
import sys
import time
from pathlib import Path
from typing import Any

from areal_hex.generator.sglang_cpu import excuse_gpu_imports

KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"
SOCKET = "http"  # in its TMPDIR, which is private
STREAM_SECONDS = 0.5


def _bind_unix_socket(*_: Any) -> socket.socket:
    """On a port, some pages need no key, and a stranger who bound it first would be sent ours."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(Path(os.environ["TMPDIR"], SOCKET)))
    return listener


def _stream_when_due(accept: Any, batch: Any, *, req: Any) -> None:
    """By the clock, and with the tokens' versions, which SGLang would send only at the end."""
    from sglang.srt.utils.weight_versions import compute_weight_version_spans

    tick = time.monotonic() // STREAM_SECONDS
    if req.finished() or req.is_retracted or tick != getattr(req, "streamed_at", None):
        req.streamed_at = tick
        accept(batch, req=req)
        if batch.rids[-1:] == [req.rid]:
            batch.weight_versions[-1] = compute_weight_version_spans(
                req.weight_version_events, batch.current_weight_version, req.send_token_offset
            )


def _stream_when_evicted(enqueue: Any, scheduler: Any, req: Any, **options: Any) -> None:
    """A request that is aborted in the queue never sends what it still holds."""
    if req.is_retracted:
        scheduler.output_streamer.stream_output([req], req.return_logprob)
    enqueue(scheduler, req, **options)


def _share_one_channel(create: Any, *arguments: Any, **options: Any) -> Any:
    """Or the answer to an abort could overtake the last tokens."""
    channels = create(*arguments, **options)
    return dataclasses.replace(channels, send_to_detokenizer=channels.send_to_tokenizer)


def _fork_children(configure: Any, settings: Any) -> None:
    """Without CUDA, they need not each import SGLang anew."""
    configure(settings)
    multiprocessing.set_start_method("fork", force=True)


COMPONENTS = "managers.scheduler_components"
HOOKS: dict[str, Any] = {
    "entrypoints.http_server._reserve_http_socket": _bind_unix_socket,
    "entrypoints.http_server._freeze_gc_after_server_warmup": lambda *_: None,  # it uses the port
    f"{COMPONENTS}.output_streamer._GenerationStreamAccumulator.accept": _stream_when_due,
    "managers.scheduler.Scheduler._add_request_to_queue": _stream_when_evicted,
    f"{COMPONENTS}.ipc_channels.SchedulerIpcChannels.create": _share_one_channel,
}


def install_hooks(forking: bool = True) -> None:
    hooks = HOOKS.copy()
    if os.environ.get("SGLANG_USE_CPU_ENGINE"):
        excuse_gpu_imports()
        if forking:
            hooks["entrypoints.engine._set_envs_and_config"] = _fork_children
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


def serve() -> None:
    sys.argv.append(f"--api-key={os.environ[KEY_VARIABLE]}")
    runpy.run_module("sglang.launch_server", run_name="__main__")


if __name__ in ("__main__", "__mp_main__"):  # the second in a child that SGLang has spawned
    install_hooks()
if __name__ == "__main__":
    serve()
