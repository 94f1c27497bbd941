"""Runs a real role, and notes what it does for the checks: `spy.py NOTES ROLE ARGUMENTS...`.

It changes no result. While NOTES/pace holds a number, the embedded engine takes that many seconds
more for each pass, since a tiny model would leave nothing under way for a fault to hit.
"""

import contextlib
import hashlib
import os
import runpy
import sys
import time
from pathlib import Path

import msgspec

from areal_hex.spec.run import write_whole
from areal_hex.wire import messages as m
from areal_hex.wire.sockets import Link


def fingerprint(tensors):
    return hashlib.sha256(
        b"".join(tensors[n].numpy().tobytes() for n in sorted(tensors))
    ).hexdigest()


def note(kind, **facts):
    line = {"kind": kind, "time": time.time(), "pid": os.getpid(), "round": int(round_number)}
    os.write(journal, msgspec.json.encode(line | facts) + b"\n")


def around(owner, name):
    """The decorated function replaces a method, and gets that method as its first argument."""

    def replace(wrapper):
        method = getattr(owner, name)
        setattr(owner, name, lambda *given, **named: wrapper(method, *given, **named))

    return replace


def watch_link():
    @around(Link, "send")
    def _(send, link, message):
        if isinstance(message, m.Hello):
            note("ready")
        elif isinstance(message, m.Generated):
            note("handed in", tokens=message.response.sampled)
        send(link, message)


def watch_generator():
    from areal_hex.generator.batcher import Batcher
    from areal_hex.generator.draft import Draft
    from areal_hex.generator.updates import Updater

    @around(Updater, "__init__")
    def _(start, updater, context, engine, *rest):
        @around(engine, "swap")
        async def _(swap, version, digests):
            pause = await swap(version, digests)
            staged = {name: engine.staged[name] for name in engine.staged.shapes}
            note("swapped", version=version, fingerprint=fingerprint(staged))
            return pause

        start(updater, context, engine, *rest)

    @around(Draft, "__init__")
    def _(start, draft, begun, *rest):
        if begun.length:
            note("took over", tokens=begun.sampled)
        start(draft, begun, *rest)

    @around(Draft, "extend")
    def _(extend, draft, tokens, *rest):
        os.write(sampled, b"." * len(tokens))
        extend(draft, tokens, *rest)

    @around(Batcher, "step")
    def _(step, batcher):
        with contextlib.suppress(FileNotFoundError):
            time.sleep(float((notes / "pace").read_text()))
        return step(batcher)

    sampled = os.open(notes / f"{name}.sampled", APPEND)


def watch_trainer():
    import safetensors.torch

    from areal_hex.trainer.learner import Learner
    from areal_hex.weights.snapshots import Snapshots

    @around(Snapshots, "take")
    def _(take, snapshots, version, tensors):
        copies = {name: tensor.detach().clone().contiguous() for name, tensor in tensors}
        file = notes / f"{round_number}.{version}.{index}.weights"
        write_whole(file, safetensors.torch.save(copies))
        take(snapshots, version, copies.items())

    @around(Learner, "step")
    def _(step, learner, groups, version):
        if index == "0":
            write_whole(notes / f"{round_number}.{version}.batch", msgspec.msgpack.encode(groups))
        return step(learner, groups, version)


if __name__ == "__main__":
    APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    notes, module = Path(sys.argv.pop(1)), sys.argv.pop(1)
    round_number, index = sys.argv[2:4]
    role = module.removeprefix("areal_hex.").removesuffix("s")
    name = f"{role}-{index}" if role in ("generator", "trainer") else role
    journal = os.open(notes / f"{name}.jsonl", APPEND)
    note("started")
    if (notes / f"{name}.lost").exists():  # its machine has been taken away
        sys.exit(sys.stdin.read())
    watch_link()
    {"generator": watch_generator, "trainer": watch_trainer}.get(role, lambda: None)()
    runpy.run_module(module, run_name="__main__", alter_sys=True)
