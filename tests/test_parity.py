"""Rule 4: the gradient does not depend on the layout. Real Megatron-Core against transformers."""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import pytest
from layouts import Layout, with_layout
from support import plan_for, wait_until

from areal_hex.spec.plan import Plan

pytestmark = [pytest.mark.slow, pytest.mark.device]

EXACT = {
    "logprob": 1e-4,
    "loss": 1e-5,
    "gradient": 1e-4,
    "norm": 1e-4,
    "update": 1e-3,
    "clip_fraction": 1e-6,
    "measures": 1e-5,
}
ROUNDED = {
    "logprob": 0.1,
    "loss": 0.02,
    "gradient": 0.25,
    "norm": 0.1,
    "update": 0.5,
    "clip_fraction": 0.05,
    "measures": 0.02,
}
LIMITS = {"fp32": EXACT, "bf16": ROUNDED, "fp16": {k: limit / 4 for k, limit in ROUNDED.items()}}

PPO = {"preset": "ppo", "gamma": 0.9, "gae_lambda": 0.8, "value_clip": 0.05}
GSPO = {"preset": "gspo", "clip": 0.03, "clip_high": 0.04}  # wide enough to leave some unclipped
OPTIONS = {"kl": 0.3, "entropy": 0.2, "importance_cap": 1.2}

# The tiny models have too few heads for tp 3 or 4, and too few experts for one to go unchosen.
VARIANTS = {
    "many_heads": ("qwen3", {"num_attention_heads": 24, "num_key_value_heads": 12}),
    # Rounding that sends a token to another expert changes far more than rounding does.
    "every_expert": ("qwen3_moe", {"num_experts_per_tok": 4}),
    "many_experts": (
        "qwen3_moe",
        {
            "num_attention_heads": 12,
            "num_key_value_heads": 4,
            "num_experts": 16,
            "moe_intermediate_size": 8,
            "norm_topk_prob": False,
            "tie_word_embeddings": True,
        },
    ),
}


class Case(NamedTuple):
    """A step in one layout, a checkpoint, and in another a step that begins before it has all."""

    model: str
    first: Layout
    second: Layout
    keys: Mapping = MappingProxyType({"preset": "areal"})
    precision: str = "fp32"
    responses: int = 4  # with one, some replicas have nothing to train

    @property
    def algorithm(self):
        """A token that rounding moves across the boundary changes the gradient by a whole term."""
        return json.dumps({"clip": 0.2 if self.precision == "fp32" else 0.99, **self.keys})

    @property
    def ranks(self):
        return max(self.first.ranks, self.second.ranks)


# Any two of tp, stages, mixed tp, dp, cp, ep, recomputation, tying and bf16 meet in some layout.
# The critic, the reference model, the entropy and GSPO each meet tp, stages, dp, cp and ep.
CASES = {
    "alone": Case("llama", Layout(), Layout(pack_tokens=4096)),
    "alone-experts": Case(
        "qwen3_moe", Layout(pack_tokens=32, recompute=True), Layout(), {"preset": "rloo"}
    ),
    "alone-skipping": Case("llama", Layout(), Layout(), {"preset": "grpo"}),
    "alone-bf16": Case("qwen3", Layout(), Layout(), precision="bf16"),
    "alone-fp16": Case("qwen2", Layout(), Layout(), {"preset": "grpo"}, "fp16"),
    "tp-then-stages": Case(
        "qwen2", Layout(tps=(2,), dp=2), Layout((1, 1, 1, 1), (1, 1, 1, 1), pack_tokens=32), PPO
    ),
    "idle-replicas": Case(
        "qwen3", Layout((2, 2), (1, 1), dp=2), Layout(dp=2, cp=2), PPO, responses=1
    ),
    "cp-beyond-kv-heads": Case("qwen2", Layout(cp=4, recompute=True), Layout((1, 3), (2, 2)), GSPO),
    "mixed-tp": Case(
        "qwen3",
        Layout((3, 1), (2, 1), dp=2, pack_tokens=32),
        Layout((1, 3), (1, 2), cp=2, recompute=True),
        {"preset": "dapo", "clip_high": 0.28},
    ),
    "mixed-odd-tp": Case(
        "many_heads",
        Layout((1, 2, 1), (2, 1, 3)),
        Layout((3, 1), (1, 4)),
        {"preset": "dr_grpo"} | OPTIONS,
    ),
    "mixed-bf16": Case(
        "llama", Layout((2, 2), (1, 2), recompute=True), Layout(dp=2, cp=2), precision="bf16"
    ),
    "mixed-fp16": Case("llama", Layout((2, 2), (1, 2)), Layout(dp=2), PPO | OPTIONS, "fp16"),
    "ep": Case(
        "qwen3_moe",
        Layout(dp=4, ep=2, pack_tokens=32),
        Layout(tps=(2,), cp=2, ep=4),
        GSPO | OPTIONS,
    ),
    "ep-mixed-tp": Case(
        "many_experts",
        Layout((1, 3), (1, 2), dp=2, ep=2, pack_tokens=32, recompute=True),
        Layout((2, 2), (2, 1), cp=2, ep=2),
        PPO | OPTIONS,
    ),
    "ep-skipping": Case(
        "qwen3_moe", Layout(dp=2, ep=2), Layout((2, 2), (1, 1), dp=2, ep=2), {"preset": "grpo"}
    ),
    "ep-unchosen-experts": Case(
        "many_experts", Layout(tps=(2,), dp=2, ep=4), Layout(tps=(2,), cp=3), responses=1
    ),
    "ep-bf16": Case(
        "every_expert", Layout(tps=(2,), ep=2), Layout((1, 3), (2, 1)), precision="bf16"
    ),
}


@pytest.fixture(scope="module")
def reference(tiny_model, tmp_path_factory, device):
    """For a case, its model's folder and the two steps as transformers takes them."""
    import tiny
    import torch
    from parity_reference import reference_steps

    folders = {family: tiny_model(family) for family in tiny.FAMILIES}
    for name, (family, changes) in VARIANTS.items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(tiny.FAMILIES, family, tiny.FAMILIES[family] | changes)
            folders[name] = tiny.save_model(family, tmp_path_factory.mktemp(name), device)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on tensors this small, more threads only wait for each other
    yield lambda case: (
        folders[case.model],
        reference_steps(folders[case.model], case.responses, case.algorithm),
    )
    torch.set_num_threads(threads)


def run_ranks(steps, scratch, device, script="parity_ranks.py"):
    """The same processes serve all layouts, since starting one takes longer than a step."""
    import torch

    torch.save(steps, scratch / "steps.pickle")
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    }
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
        for library in ("transformer_engine", "apex", "amp_C"):
            (scratch / f"{library}.py").write_text("raise SystemExit('this needs a GPU')")
        paths = [str(scratch), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [
        sys.executable,
        Path(__file__).with_name(script),
        scratch / "steps.pickle",
    ]
    ranks = max(len(plan.trainer.devices) for _, _, plan, _ in steps)
    processes = [subprocess.Popen([*command, str(r)], env=environment) for r in range(ranks)]

    def all_done():
        codes = [process.poll() for process in processes]
        assert not any(codes), f"the ranks exited with {codes}"
        return None not in codes

    try:
        wait_until(all_done, seconds=900)
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def results(reference, tmp_path_factory, device, request):
    """A folder for each chosen case that this machine can run."""
    import torch
    from parity_reference import JOB

    @functools.cache
    def one_device_plan(model, precision, responses, algorithm):
        batch = {"prompts": 3, "responses_per_prompt": responses, "minibatches": 2}
        job = JOB | {
            "precision": precision,
            "batch": batch,
            "algorithm": json.loads(algorithm),
        }
        return json.loads(plan_for(model, device, gpus=1, **job).to_json())

    scratch, steps = tmp_path_factory.mktemp("parity"), []
    chosen = " ".join(item.name for item in request.session.items if item.path == request.path)
    for name, case in CASES.items():
        if f"[{name}]" not in chosen:
            continue
        if device == "cuda" and case.ranks > torch.cuda.device_count():
            continue
        (scratch / name).mkdir()
        model, wanted = reference(case)
        alone = one_device_plan(model, case.precision, case.responses, case.algorithm)
        for version, layout in enumerate((case.first, case.second)):
            plan = Plan.model_validate(with_layout(alone, layout))
            steps.append((scratch / name, version, plan, wanted[version]))
    run_ranks(steps, scratch, device)
    return scratch


@pytest.mark.parametrize("name", CASES)
def test_a_layout_gives_the_reference_loss_gradient_and_update(name, results):
    if not (results / name).exists():
        pytest.skip("NCCL needs a card for each rank")
    case = CASES[name]
    limits = LIMITS[case.precision]
    ranks = [json.loads(path.read_text()) for path in (results / name).glob("errors-*")]
    print(name, *(f"{kind} {max(rank[kind] for rank in ranks):.1e}" for kind in limits), sep=", ")
    assert len(ranks) == case.first.ranks + case.second.ranks
    assert not [(k, rank[k]) for rank in ranks for k in limits if not rank[k] <= limits[k]]


def test_the_reference_clips_tokens_and_leaves_experts_unchosen(reference):
    for name in ("alone", "cp-beyond-kv-heads", "ep"):
        assert all(0 < logged["clip_fraction"] < 0.4 for _, logged, _ in reference(CASES[name])[1])
    _, ((_, _, ((_, gradients, _),)), _) = reference(CASES["ep-unchosen-experts"])
    assert not all(tensor.any() for tensor in gradients[0].values())
