"""The trainer or the embedded engine alone on this machine's GPU, beside the planner's predictions.

    python benchmarks/gpu.py model FOLDER      # random weights in the shape of Qwen2.5-1.5B
    python benchmarks/gpu.py trainer|engine FOLDER PROMPTS,PROMPT_TOKENS,RESPONSE_TOKENS ...

Each prompt has eight responses, all of that length. The first round of a case only warms up.
"""

import argparse
import asyncio
import contextlib
import gc
import json
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from generation import RESPONSES, generate, load_weights

from areal_hex.costs.generation import replica_cost
from areal_hex.generator.embedded import EmbeddedEngine
from areal_hex.planner.making import make_plan
from areal_hex.spec.cluster import Cluster
from areal_hex.spec.job import Job
from areal_hex.spec.machine import this_machine
from areal_hex.spec.model import load_config, load_shape
from areal_hex.weights.device import claim_device

QWEN = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
HERE = this_machine().pools["local"]


def make_model(folder, tokenizer):
    import transformers

    words = transformers.AutoTokenizer.from_pretrained(tokenizer)
    words.save_pretrained(folder)
    config = transformers.Qwen2Config(**QWEN, eos_token_id=words.eos_token_id)
    with torch.device(HERE.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def plan_for(model, prompts, prompt, response):
    """With a card for the trainer, and another for the engine."""
    job = Job(
        model=str(model),
        batch={"prompts": prompts, "responses_per_prompt": RESPONSES},
        data={"max_prompt_tokens": prompt},
        generation={"max_new_tokens": response},
        lengths={"prompt_mean": prompt, "response_mean": response, "response_std": 0},
        placement={"stages": ["local"], "tp": 1, "dp": 1, "cp": 1},
    )
    pool = HERE.model_copy(update={"gpus_per_node": 2, "engine": "embedded"})
    return make_plan(job, Cluster(pools={"local": pool}, launcher="local"), load_shape(job.model))


@contextlib.contextmanager
def timed(seconds, profile=False):
    with torch.profiler.profile() if profile else contextlib.nullcontext() as profiler:
        began = time.perf_counter()
        yield
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    if profile:
        print(profiler.key_averages().table("self_device_time_total", 30))


def used_gb():
    """The peak, since torch's allocator keeps all that it ever took."""
    free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
    return round((total - free) / 1e9, 1)


async def trainer(plan, device, case, rounds):
    from trainer import Learner, make_groups

    (prompts, prompt, response), model, seconds = case, Path(plan.job.model), []
    learner = Learner(plan, load_config(model), model, device, 600)
    for profile in rounds:
        groups = make_groups(learner, prompt, np.full((prompts, RESPONSES), response))
        with timed(seconds, profile):
            learner.step(groups, 0)
    notes = {"pack_tokens": plan.trainer.pack_tokens, "recompute": plan.trainer.recompute}
    notes |= {"gb": used_gb(), "planned_gb": plan.trainer.stages[0].memory_gb}
    return seconds, plan.predicted.training_seconds, notes


async def engine(plan, device, case, rounds):
    (prompts, prompt, response), model, seconds = case, Path(plan.job.model), []
    run, replica = SimpleNamespace(plan=plan, config=load_config(model)), plan.generators[0]
    running, cost = prompts * RESPONSES, replica_cost(plan, replica)
    assert replica.max_running >= running, "the prediction is for all responses at once"
    subject = EmbeddedEngine(run, replica, device, 0)
    digests = await load_weights(subject, model)
    working = asyncio.create_task(subject.run())
    for profile in rounds:
        texts = np.random.default_rng().integers(plan.shape.vocab_size, size=(prompts, prompt))
        with timed(seconds, profile):
            await generate(subject, working, texts.tolist(), response, ())
    notes = {"gb": used_gb(), "planned_gb": replica.memory_gb}
    notes |= {"pause": await subject.swap(1, digests), "predicted_pause": cost.swap_seconds}
    if device.type == "cuda":  # the buffer is about to be freed
        torch.cuda.cudart().cudaHostUnregister(subject.staged.buffer.data_ptr())
    passes = cost.pass_seconds(running, running * (prompt + np.arange(response))).sum()
    return seconds, passes + cost.prefill_seconds(prompts * prompt, prompt / 2), notes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["model", "trainer", "engine"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", type=lambda text: [*map(int, text.split(","))])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=2, help="how many are timed")
    parser.add_argument("--profile", action="store_true", help="one more round, under the profiler")
    options = parser.parse_args()
    if options.what == "model":
        make_model(options.folder, options.tokenizer)
        return
    measure = trainer if options.what == "trainer" else engine
    backend = "nccl" if HERE.device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    for case in options.cases:
        plan = plan_for(options.folder, *case)
        device = claim_device(SimpleNamespace(plan=plan), "local")
        rounds = [False] * (1 + options.rounds) + [True] * options.profile
        seconds, predicted, notes = asyncio.run(measure(plan, device, case, rounds))
        tokens = case[0] * RESPONSES * case[2]
        rates = [round(tokens / each) for each in seconds[1 : 1 + options.rounds]]
        line = {"case": case, "tokens_per_s": rates, "predicted": round(tokens / predicted)}
        print(json.dumps(line | {"warm_up_seconds": round(seconds[0], 1)} | notes), flush=True)
        gc.collect()
        torch.cuda.empty_cache()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
