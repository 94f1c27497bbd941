"""A training step's gain from packing and shared prompts, and its peak memory against the plan's.

    python benchmarks/trainer.py speed|memory [--device cuda]

The models are made up. For `speed` it has SmolLM2-135M's layers and its share of work in the head,
but only --layers of them. On a CPU the time is that of one thread, which other load moves little.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from areal_hex.launcher.environment import CPU_TUNING
from areal_hex.planner.making import make_plan
from areal_hex.spec.cluster import Cluster
from areal_hex.spec.job import Job
from areal_hex.spec.model import load_config, load_shape
from areal_hex.trainer import passes, storage
from areal_hex.trainer.learner import Learner
from areal_hex.wire.messages import Group, Response

RANDOM = np.random.default_rng(0)
# Tokens of the prompts, and of each response to each.
BATCHES = {
    "90 + 8 × 128": (90, np.full((4, 8), 128)),
    "400 + 8 × 16": (400, np.full((4, 8), 16)),
    "20 + 8 × long tail": (20, RANDOM.lognormal(4, 0.9, (4, 8)).clip(2, 512).astype(int)),
}
PADDED_MICRO_BATCH = 4
# The model, the tokens of the longest response, and the device's GB. Little forces recomputation.
PEAKS = {
    "weights": ({"hidden": 384, "mlp": 1024, "layers": 4, "tied": False}, 2048, 80),
    "activations": ({"hidden": 128, "mlp": 2048, "layers": 16}, 4096, 80),
    "recomputed": ({"hidden": 128, "mlp": 2048, "layers": 16}, 4096, 3),
}


def make_learner(
    device, sizes, lengths, memory_gb=80, *, hidden, mlp, layers, words, tied=True, **job
):
    heads = hidden // 64
    config = {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(heads // 3, 1),
        "vocab_size": words,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": tied,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        job = Job(
            model=folder,
            batch={"prompts": sizes[0], "responses_per_prompt": sizes[1]},
            data={"max_prompt_tokens": lengths[0]},
            generation={"max_new_tokens": lengths[1]},
            placement={"stages": ["box"], "tp": 1, "dp": 1, "cp": 1},
            precision="fp32" if device == "cpu" else "bf16",
            **job,
        )
        gpu = {"name": "a100-80", "memory_gb": memory_gb}
        pool = {"gpu": gpu, "gpus_per_node": 2, "device": device, "engine": "embedded"}
        plan = make_plan(job, Cluster(pools={"box": pool}, launcher="local"), load_shape(folder))
        learner = Learner(plan, load_config(Path(folder)), None, torch.device(device), 600)
    for weight in learner.policy.model.parameters():
        weight.data.normal_(weight.dim() == 1, 0.02)
    learner.policy.optimizer.reload_model_params()
    return learner


def make_groups(learner, prompt, lengths):
    words = learner.plan.shape.vocab_size

    def tokens(count):
        return RANDOM.integers(words, size=count, dtype=np.int32).tobytes()

    def response(count):
        logprobs = np.full(count, -np.log(words), np.float32).tobytes()
        return Response(tokens(count), logprobs, [(0, count)], False)

    return [
        Group(tokens(prompt), list(map(response, row)), RANDOM.random(len(row)).tolist())
        for row in np.asarray(lengths).tolist()
    ]


def speed(device, layers):
    model = {"hidden": 576, "mlp": 1536, "layers": layers, "words": 49152 * layers // 30}
    grouped, apart = (make_learner(device, s, (512, 512), **model) for s in ((4, 8), (32, 1)))
    clock = time.process_time if device == "cpu" else time.perf_counter

    def seconds(learner, prompt, lengths, each_pack=None):
        """`each_pack` sequences make a pack, in order, in place of the trainer's own dealing."""
        groups, dealt = make_groups(learner, prompt, lengths), passes.deal
        if each_pack:
            dealt = mock.Mock(return_value=[np.arange(32).reshape(-1, each_pack).tolist()])
        with mock.patch.object(passes, "deal", dealt):
            began = clock()
            learner.step(groups, 0)
            return clock() - began

    seconds(grouped, 400, np.full((4, 8), 4))  # to warm up
    seconds(apart, 60, np.full((32, 1), 4))
    print("Seconds a step, and the gain from packing (against the faster of the two) and sharing")
    print(f"{'':20}  padded  single  packed  shared  packing  sharing")
    for name, (prompt, lengths) in BATCHES.items():
        alone = lengths.reshape(-1, 1)  # a prompt for each response, so that none is shared
        longest = np.sort(alone, None).reshape(-1, PADDED_MICRO_BATCH).max(1, keepdims=True)
        padded = seconds(apart, prompt, longest.repeat(PADDED_MICRO_BATCH, 0), PADDED_MICRO_BATCH)
        single, packed = seconds(apart, prompt, alone, 1), seconds(apart, prompt, alone)
        shared = seconds(grouped, prompt, lengths)
        gains = f"{min(padded, single) / packed:8.2f}x{packed / shared:8.2f}x"
        print(f"{name:20}{padded:8.2f}{single:8.2f}{packed:8.2f}{shared:8.2f}{gains}", flush=True)


def peak(device, name):
    model, longest, memory_gb = PEAKS[name]
    learner = make_learner(device, (1, 2), (64, longest), memory_gb, words=150_000, **model)
    learner.step(make_groups(learner, 64, [[2, 2]]), 0)  # Adam's state exists from here on
    # The worst moment: generators' weights on offer, and a whole checkpoint still to be written.
    files = [content for _, content in storage._snapshot(learner, Path()) if type(content) is dict]
    files.append({key: t.to("cpu", copy=True) for key, t in learner.stage_tensors()})
    copies = sum(t.nbytes for file in files for t in file.values()) * (device == "cpu") / 1e9
    learner.step(make_groups(learner, 64, [[longest // 2, longest]]), 0)
    used = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    if device == "cuda":
        free, total = torch.cuda.mem_get_info()  # torch's allocator keeps all that it ever took
        used = (total - free) / 1e9
    trainer = learner.plan.trainer
    planned = trainer.stages[0].memory_gb
    print(
        f"{name:12} recompute {trainer.recompute!s:5}  planned {planned:.2f} GB  "
        f"peak {used:.2f} GB  {used / planned - 1:+.0%}  "
        f"without {copies:.2f} GB of copies {(used - copies) / (planned - copies) - 1:+.0%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=["speed", "memory", *PEAKS])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.child:  # a fresh process for each peak, with the allocator set as in a run
        environment = os.environ | CPU_TUNING | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        if options.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        flags = ["--child", f"--device={options.device}", f"--layers={options.layers}"]
        for measure in PEAKS if options.measure == "memory" else [options.measure]:
            subprocess.run([sys.executable, __file__, measure, *flags], env=environment, check=True)
        return
    backend = "gloo" if options.device == "cpu" else "nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    if options.measure == "speed":
        speed(options.device, options.layers)
    else:
        peak(options.device, options.measure)


if __name__ == "__main__":
    main()
