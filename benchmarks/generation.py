"""The embedded engine alone, on random prompts: tokens per second, and the cost of a swap.

Times are the process's CPU seconds on one thread, and the pause is wall time.
With --fp8-gap it measures instead how far FP8 weights move the log-probabilities.
"""

import argparse
import asyncio
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from areal_hex.generator.draft import Draft
from areal_hex.generator.embedded import EmbeddedEngine
from areal_hex.planner.making import make_plan
from areal_hex.spec.job import Job
from areal_hex.spec.machine import this_machine
from areal_hex.spec.model import load_shape
from areal_hex.spec.records import RunInfo
from areal_hex.spec.run import RunFolder, write_record
from areal_hex.weights.flat import digest
from areal_hex.wire.messages import NOT_BEGUN

GROUPS, RESPONSES = 4, 8
# A prompt's tokens, and the most of a response. In the last, one word in 32 ends a response.
SHAPES = {"gsm8k": (90, 128), "long-prompts": (400, 16), "long-tail": (20, 256)}


async def started_engine(model, prompt_tokens, most_tokens, stop_tokens, fp8=False):
    job = Job(
        model=str(model),
        precision="fp32",
        data={"max_prompt_tokens": prompt_tokens},
        batch={"prompts": GROUPS, "responses_per_prompt": RESPONSES},
        generation={"max_new_tokens": most_tokens, "fp8": fp8},
    )
    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(Path(folder))
        run.plan, run.model = make_plan(job, this_machine(), load_shape(str(model))), model
        write_record(run.info_file, RunInfo(model_folder="", stop_tokens=stop_tokens))
        running = GROUPS * RESPONSES
        sizes = {"max_running": running, "kv_tokens": running * run.plan.context_tokens}
        replica = run.plan.generators[0].model_copy(update=sizes)
        engine = EmbeddedEngine(run, replica, torch.device("cpu"), 0)
    return engine, await load_weights(engine, model), asyncio.create_task(engine.run())


async def load_weights(engine, model):
    for file in model.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            engine.staged[name].copy_(tensor)
    digests = {name: digest(engine.staged[name]) for name in engine.staged.shapes}
    await engine.swap(0, digests)
    return digests


async def generate(engine, working, prompts, *limits):
    drafts = [[Draft(NOT_BEGUN, *limits) for _ in range(RESPONSES)] for _ in prompts]
    results = asyncio.gather(
        *(
            result
            for group, prompt in enumerate(prompts)
            for result in engine.generate(group, prompt, 0, drafts[group])
        )
    )
    done, _ = await asyncio.wait([results, working], return_when=asyncio.FIRST_COMPLETED)
    return done.pop().result()


async def speed(model, shape):
    prompt_tokens, most_tokens = SHAPES[shape]
    stops = list(range(0, 10**6, 32)) if shape == "long-tail" else []
    engine, digests, working = await started_engine(model, prompt_tokens, most_tokens, stops)
    prompts = np.random.default_rng(0).integers(100, 20_000, (GROUPS, prompt_tokens)).tolist()
    began = time.process_time()
    responses = await generate(engine, working, prompts, most_tokens, set(stops))
    lengths = [response.length for response in responses]
    ended = time.process_time()
    pause = await engine.swap(1, digests)
    return {
        "shape": shape,
        "tokens": sum(lengths),
        "longest": max(lengths),
        "tokens_per_s": round(sum(lengths) / (ended - began), 1),
        "swap_seconds": round(time.process_time() - ended, 2),
        "pause_seconds": round(pause, 4),
    }


async def gap(model, fp8):
    """The mean absolute difference from 32-bit transformers, as `logprob_gap` is."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    questions = [f"A shop has {n} pens and sells {n // 3}. How many are left?" for n in (48, 75)]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    limits = 64, [tokenizer.eos_token_id]
    engine, _, working = await started_engine(model, 128, *limits, fp8)
    reference, gaps = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), []
    for index, response in enumerate(await generate(engine, working, prompts, *limits)):
        tokens = np.frombuffer(response.tokens, np.int32).tolist()
        inputs = torch.tensor([prompts[index // RESPONSES] + tokens[:-1]])
        with torch.no_grad():
            logits = reference(inputs, logits_to_keep=len(tokens)).logits[0]
        wanted = logits.log_softmax(-1)[range(len(tokens)), tokens].numpy()
        gaps += np.abs(wanted - np.frombuffer(response.logprobs, np.float32)).tolist()
    return {"fp8": fp8, "tokens": len(gaps), "mean_gap": np.mean(gaps), "worst_gap": max(gaps)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--fp8-gap", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    model = Path(options.model)
    if not model.is_dir():
        model = Path(snapshot_download(options.model, allow_patterns=["*.json", "model*"]))
    for case in (False, True) if options.fp8_gap else options.shapes:
        print(json.dumps(asyncio.run((gap if options.fp8_gap else speed)(model, case))), flush=True)
