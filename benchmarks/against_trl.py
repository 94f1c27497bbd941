"""Response tokens trained per second: areal-hex, then TRL's GRPOTrainer, on this machine.

Both get the same cores, model, prompts, batch, precision and reward. For each shape TRL first takes
one step under each of several settings, and is then timed at the fastest.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from statistics import fmean

import shapes
import torch

from areal_hex.costs.hardware import attention_flops
from areal_hex.launcher.environment import CPU_TUNING
from areal_hex.spec.machine import cores
from areal_hex.spec.model import load_shape
from areal_hex.weights.flat import DTYPES

# TRL gets the allocator settings that we give ourselves, which help it too.
ALLOCATOR = {key: value for key, value in CPU_TUNING.items() if key.startswith("MALLOC")}
GENERATING = [
    {"use_transformers_continuous_batching": True},
    {},
    {"cache_implementation": "static"},
]
TRAINING = [{"per_device_train_batch_size": size} for size in (1, 4, 16)]


def matrix_flops(precision):
    """The best rate of a large product."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = 8192 if device == "cuda" else 2048
    matrix = torch.randn(size, size, dtype=DTYPES[precision], device=device)
    seconds = timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1, repeat=10)
    return 2 * size**3 / min(seconds)


def limit(job, steps, flops):
    """Tokens a second if all time went into the products that the job needs, at that rate.

    Each token has two forward passes and a backward pass of twice the cost. A prompt counts once.
    """
    shape, group = load_shape(job["model"]), job["batch"]["responses_per_prompt"]
    prompt = fmean(step["prompt_mean"] for step in steps)
    response = fmean(step["response_tokens"] / step["responses"] for step in steps)
    own_prompt = prompt / group
    pairs = response * (prompt + response / 2) + own_prompt * prompt / 2
    layer = 2 * shape.layer_parameters * (response + own_prompt) + pairs * attention_flops(shape)
    forward = shape.num_hidden_layers * layer + 2 * shape.table_parameters * response
    return response * flops / (4 * forward), prompt, response


def run_trl(job, setting, seconds):
    """With 0 seconds it takes a single step."""
    with tempfile.NamedTemporaryFile("r") as out:
        arguments = (json.dumps(job), json.dumps(setting), str(seconds), out.name)
        done = subprocess.run(
            [sys.executable, Path(__file__).with_name("trl_peer.py"), *arguments],
            env=os.environ | ALLOCATOR,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise ChildProcessError(
                f"TRL exited with {done.returncode} under {setting}: {done.stderr[-500:]}"
            )
        return json.load(out)


def best_trl_setting(job):
    """Generating and training are timed apart, so one step tries a choice for each."""
    trials = {"generating": [], "training": []}
    for choices in zip(GENERATING, TRAINING, strict=True):
        try:
            (step,) = run_trl(job, choices[0] | choices[1], 0)
        except ChildProcessError as error:  # a large micro-batch may not fit
            print(f"  {error}", flush=True)
            continue
        for (phase, tried), choice in zip(trials.items(), choices, strict=True):
            tried.append((cost := step[phase] / step["response_tokens"], choice))
            print(f"  TRL trial: {phase} {1000 * cost:.1f} ms a token, {choice}", flush=True)
    generating, training = (min(tried, key=lambda trial: trial[0])[1] for tried in trials.values())
    return generating | training


def compare(name, job, options):
    steps = shapes.run_ours(job, options.seconds)
    flops, ours = matrix_flops(job["precision"]), shapes.rate(steps)
    most, prompt, response = limit(job, steps, flops)
    batch = job["batch"]
    print(
        f"{name}: {batch['prompts']} prompts of {prompt:.0f} tokens × "
        f"{batch['responses_per_prompt']} responses of {response:.0f} on average, "
        f"{job['precision']}\n"
        f"  limit     {most:8.1f} tokens/s at {flops / 1e9:,.0f} GFLOPS\n"
        f"  areal-hex {ours:8.1f} tokens/s over {len(steps) - 1} steps, "
        f"{ours / most:.0%} of the limit",
        flush=True,
    )
    setting = options.trl or best_trl_setting(job)
    steps = run_trl(job, setting, options.seconds)
    theirs = shapes.rate(steps)
    print(f"  TRL       {theirs:8.1f} tokens/s over {len(steps) - 1} steps, {json.dumps(setting)}")
    print(f"  ratio     {ours / theirs:8.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    shapes.add_options(parser)
    parser.add_argument("--shape", choices=shapes.SHAPES, action="append", help="default: all")
    parser.add_argument("--trl", type=json.loads, help="TRL's settings as JSON, to skip the trials")
    options = parser.parse_args()
    hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{cores()} CPU cores"
    print(f"{options.model} on {hardware}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.shape or shapes.SHAPES:
            compare(name, shapes.make_job(name, options, Path(folder)), options)


if __name__ == "__main__":
    main()
