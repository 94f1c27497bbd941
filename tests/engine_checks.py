"""Run by test_engines.py in the engine's own interpreter: generate, interrupt, update, corrupt."""

import asyncio
import copy
import itertools
import json
import os
import sys
from pathlib import Path

import aiohttp
import numpy as np
import psutil
import torch
from listeners import is_private, paths_of, ports_of, shows
from tiny import load_reference, reference_logprobs

from areal_hex.generator import decoder, fp8
from areal_hex.generator.draft import Draft
from areal_hex.generator.embedded import EmbeddedEngine
from areal_hex.spec.errors import RunError
from areal_hex.spec.run import RunFolder
from areal_hex.weights.flat import digest
from areal_hex.wire.messages import NOT_BEGUN, Response

PROMPTS = [[5], list(range(10, 22)), list(range(10, 17))]
STOP_TOKENS, MOST_TOKENS = [1, 7], 90
GROUPS, DRAFTS = itertools.count(), []


def checkpoint_tensors(model):
    """In memory, transformers stacks a layer's experts."""
    for name, parameter in model.named_parameters():
        layer, _, stack = name.partition(".experts.")
        if not stack:
            yield name, parameter
            continue
        kinds = stack.split("_")[:-1]  # gate_up_proj or down_proj
        for number, expert in enumerate(parameter):
            for kind, part in zip(kinds, expert.chunk(len(kinds)), strict=True):
                yield f"{layer}.experts.{number}.{kind}_proj.weight", part


@torch.no_grad()
def rounded_to_fp8(model):
    model = copy.deepcopy(model)
    for name, tensor in checkpoint_tensors(model):
        if fp8.is_quantised(name):
            tensor.copy_(fp8.dequantise(*fp8.quantise(tensor), tensor.dtype))
    return model


async def offer(engine, model, version, spoil=None):
    digests = {}
    for name, parameter in checkpoint_tensors(model):
        engine.staged[name].copy_(parameter.detach())
        digests[name] = digest(engine.staged[name])
    if spoil:
        engine.staged[spoil].view(torch.uint8).view(-1)[0] ^= 1
    await engine.swap(version, digests)


async def refusal(update):
    try:
        await update
    except RunError as error:
        return str(error)
    return ""


@torch.no_grad()
def gaps(models, prompt, response, temperature):
    """Each token against the reference for the version that it claims."""
    versions = np.concatenate([np.full(count, version) for version, count in response.spans])
    wanted = torch.stack(
        [reference_logprobs(m, prompt, response.tokens, temperature) for m in models]
    )
    claimed = np.frombuffer(response.logprobs, np.float32)
    return np.abs(wanted.numpy()[versions, range(len(versions))] - claimed)


def begin(engine, prompt, begun, deadline=0):
    group = next(GROUPS)
    drafts = [Draft(response, MOST_TOKENS, STOP_TOKENS) for response in begun]
    DRAFTS.extend(drafts)
    return group, [*map(asyncio.ensure_future, engine.generate(group, prompt, deadline, drafts))]


async def under_way():
    """Until an open draft has grown past the two tokens that start its requests."""
    async with asyncio.timeout(120):
        while not any(draft.room and len(draft.tokens) > 2 for draft in DRAFTS):
            await asyncio.sleep(0.002)


def note_lengths_in_pause(engine, lengths):
    call = engine._call

    async def noting(path, body=None):
        if path == "/continue_generation":
            await asyncio.sleep(0.3)
            lengths[:] = [len(draft.tokens) for draft in DRAFTS]
            engine._call = call
        return await call(path, body)

    engine._call = noting


async def first_of(tasks):
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)


async def recalled_and_carried_on(engine, update):
    """Pairs of what was handed in and the whole: running, queued, and evicted by an update."""
    prompt, parts = PROMPTS[1], []
    engine.recall(-1)
    for interrupt in ("at once", "running", "evicted"):
        group, tasks = begin(engine, prompt, [NOT_BEGUN] * 12)
        if interrupt != "at once":
            await first_of(tasks[1:])
        if interrupt == "evicted":
            # More urgent work takes every place as the update ends.
            _, urgent = begin(engine, PROMPTS[2], [NOT_BEGUN] * 8, deadline=-1)
            tasks += urgent
            await update()
        engine.recall(group)
        engine.recall(group)
        parts += [part for part in await asyncio.gather(*tasks) if part.unfinished]
    return list(zip(parts, await asyncio.gather(*begin(engine, prompt, parts)[1]), strict=True))


def nearly_done(room):
    length = MOST_TOKENS - room
    tokens = np.full(length, 9, np.int32).tobytes()
    return Response(tokens, bytes(4 * length), [(0, length)], False)


async def order_of_endings(engine):
    """The deadlines of a crowd that has eight tokens each to go, the urgent ones sent last."""
    begun, order = nearly_done(8), []

    async def note(deadline, task):
        await task
        order.append(deadline)

    crowd = [(d, task) for d in (5, 3) for task in begin(engine, [4 + d], [begun] * 32, d)[1]]
    await asyncio.gather(*itertools.starmap(note, crowd))
    return order


async def cached_prompt_tokens(engine, prompt):
    """What SGLang says that it found in its cache, for each request of a new group."""
    cached, stream = [], engine._stream

    async def noting(body, draft):
        meta = await stream(body, draft)
        cached.append(meta["cached_tokens"])
        return meta

    engine._stream = noting
    await asyncio.gather(*begin(engine, prompt, [nearly_done(4)] * 4)[1])
    engine._stream = stream
    return sorted(cached)


async def exposure(engine):
    """What its server listens on, and how it answers strangers and nonsense."""
    processes, statuses = psutil.Process().children(recursive=True), set()
    connector = aiohttp.UnixConnector(engine._http.connector.path)
    async with aiohttp.ClientSession("http://sglang", connector=connector) as stranger:
        for path in ("/generate", "/abort_request", "/update_weights_from_disk", "/server_info"):
            for headers in ({}, {"Authorization": "Bearer " + "0" * 64}):
                async with stranger.post(path, headers=headers, json={}) as reply:
                    statuses.add(reply.status)
    async with engine._http.post("/generate", data=b"\x80{") as reply:
        malformed = reply.status
    oversized = await refusal(*begin(engine, [5] * 100_000, [NOT_BEGUN])[1])
    await asyncio.gather(*begin(engine, [5], [nearly_done(2)])[1])  # it still serves
    return {
        "ips": [ip for _, ip, _ in ports_of(processes)],
        "paths": {path: is_private(path) for path in paths_of(processes)},
        "key": engine._key,
        "key_shown": shows(engine._key, processes),
        "statuses": [*statuses, malformed],
        "oversized": oversized,
    }


async def main(run, device, weights):
    if weights == "fp8":  # past the plan's own check, which refuses SGLang's FP8 on a CPU
        generation = run.plan.job.generation.model_copy(update={"fp8": True})
        job = run.plan.job.model_copy(update={"generation": generation})
        run.plan = run.plan.model_copy(update={"job": job})
    replica, settings = run.plan.generators[0], run.plan.job.generation
    if run.config.model_type in ("qwen2", "qwen3"):  # a GPU's way, short of the capture
        decoder.has_fixed_addresses = lambda _: True
    kind = EmbeddedEngine
    if replica.engine == "sglang":
        from areal_hex.generator import sglang_engine

        kind = sglang_engine.SglangEngine
        if settings.fp8 and device.type == "cpu":
            sglang_engine.SERVER = "sglang_fp8_on_cpu"
            os.chdir(Path(__file__).parent)
    engine, models = kind(run, replica, device, 0), [load_reference(run.model) for _ in range(2)]
    torch.manual_seed(0)
    for parameter in models[1].parameters():
        parameter.data = (parameter * (1 + 0.3 * torch.randn_like(parameter))).bfloat16().float()
    await engine.start()
    working = asyncio.create_task(engine.run())
    working.add_done_callback(lambda _: (working.print_stack(), os._exit(1)))

    def start(count):
        return [(p, task) for p in PROMPTS for task in begin(engine, p, [NOT_BEGUN] * count)[1]]

    await offer(engine, models[0], 0)
    moved, order = [], None
    # SGLang is slow on a CPU, and schedules every model alike.
    if replica.engine == "embedded" or run.config.model_type == "llama":
        moved = await recalled_and_carried_on(engine, lambda: offer(engine, models[1], 1))
        await offer(engine, models[0], 0)
        order = await order_of_endings(engine)
    DRAFTS.clear()
    started, in_pause = start(4), []
    await under_way()
    early = [draft.news() for draft in DRAFTS]
    if replica.engine == "sglang":
        note_lengths_in_pause(engine, in_pause)
    await offer(engine, models[1], 1)
    first = [(prompt, await task) for prompt, task in started]
    first += [(PROMPTS[1], whole) for _, whole in moved]
    again = [(prompt, await task) for prompt, task in start(1)]  # would hit any cached prefix
    cast = [rounded_to_fp8(model) for model in models] if settings.fp8 else models
    every_gap = np.concatenate([gaps(cast, *pair, settings.temperature) for pair in first + again])
    swapped = np.concatenate([gaps(cast[::-1], *pair, settings.temperature) for pair in again])
    found = {
        "worst_gap": float(every_gap.max()),
        "mean_gap": float(every_gap.mean()),
        "gap_if_swapped": float(swapped.max()),
        "spans": [response.spans for _, response in first],
        "later_spans": [response.spans for _, response in again],
        "endings": [
            (r.length, int(np.frombuffer(r.tokens, np.int32)[-1]), r.truncated) for _, r in first
        ],
        "recalled": [part.length for part, _ in moved],
        "kept": all(
            whole.tokens.startswith(part.tokens) and whole.logprobs.startswith(part.logprobs)
            for part, whole in moved
        ),
        "order": order,
        "early": [
            part.length
            for part, (_, whole) in zip(early, first, strict=False)
            if part and whole.tokens.startswith(part.tokens)
        ],
        "in_pause": in_pause,
        "flipped_bit": await refusal(
            offer(engine, models[1], 2, spoil="model.layers.1.self_attn.k_proj.weight")
        ),
    }
    if replica.engine == "sglang":
        found["cached"] = await cached_prompt_tokens(engine, list(range(30, 40)))
        # SGLang reports success when it skips a tensor, so make it skip one.
        (link,) = Path(os.environ["TMPDIR"]).glob("*/model.safetensors")
        with link.open("r+b") as file:
            header = file.read(100_000)
            file.seek(header.index(b"down_proj", header.index(b"layers.2.mlp")))
            file.write(b"dawn_proj")
        found["progress"] = await engine.progress()
        found |= await exposure(engine)
        found["skipped_tensor"] = await refusal(offer(engine, models[0], 3))
    (run.path / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    asyncio.new_event_loop().run_until_complete(
        main(RunFolder(Path(sys.argv[1])), torch.device(sys.argv[2]), sys.argv[3])
    )
    os._exit(0)
