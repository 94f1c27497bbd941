"""Rules 3 and 5 on both engines, with transformers as the reference."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import plan_for

from areal_hex.spec.records import RunInfo
from areal_hex.spec.run import RunFolder, write_record

pytestmark = [pytest.mark.slow, pytest.mark.device]

STOP_TOKENS, MOST_TOKENS = [1, 7], 90


@pytest.mark.parametrize(
    ("engine", "family", "tp"),
    [
        ("embedded", "llama", 1),
        ("embedded", "qwen2", 1),
        ("embedded", "qwen3", 1),
        ("embedded", "qwen3_moe", 1),
        ("sglang", "llama", 1),
        ("sglang", "qwen2", 2),  # with a vocabulary and an MLP that SGLang pads
        ("sglang", "qwen3_moe", 2),
    ],
)
def test_responses_survive_new_weights_with_true_logprobs(
    engine, family, tp, tiny_model, device, tmp_path, request
):
    import torch

    if device == "cuda" and torch.cuda.device_count() < tp:
        pytest.skip("NCCL needs a card for each rank")
    exact = engine == "embedded" or device == "cpu"
    plan = plan_for(
        tiny_model("qwen3"),
        device,
        engine,
        precision="fp32" if exact else "bf16",
        generation={"max_new_tokens": MOST_TOKENS, "temperature": 1.3},
        placement={"generator_tp": tp},
    )
    # Fewer places than requests, so that some join while others run.
    cache = 448 if engine == "embedded" else 4096  # and too little, so that some are evicted
    replica = plan.generators[0].model_copy(update={"max_running": 8, "kv_tokens": cache})
    run = RunFolder(tmp_path)
    run.plan_file.write_text(plan.model_copy(update={"generators": (replica,)}).to_json())
    write_record(run.info_file, RunInfo(model_folder="", stop_tokens=STOP_TOKENS))
    shutil.copytree(tiny_model(family), run.model)

    python = request.getfixturevalue("sglang_python") if engine == "sglang" else sys.executable
    with tempfile.TemporaryDirectory() as scratch:
        checks = subprocess.Popen(
            [python, Path(__file__).with_name("engine_checks.py"), run.path, device],
            env=os.environ | {"TMPDIR": scratch, "OMP_NUM_THREADS": "1"},
            start_new_session=True,
        )
        try:
            assert checks.wait(600) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(checks.pid, signal.SIGKILL)

    found = json.loads((tmp_path / "found.json").read_text())
    assert found["worst_gap"] < (1e-4 if exact else 0.2) and found["gap_if_swapped"] > 0.4
    assert any([version for version, _ in spans] == [0, 1] for spans in found["spans"])
    assert all([version for version, _ in spans] == [1] for spans in found["later_spans"])
    for length, last, truncated in found["endings"]:
        assert truncated == (last not in STOP_TOKENS)
        assert length == MOST_TOKENS if truncated else length <= MOST_TOKENS
    assert all(len(dict(spans)) == len(spans) for spans in found["spans"])
    assert found["kept"] and found["recalled"][:12] == [0] * 12
    assert sum(length > 1 for length in found["recalled"]) > 4
    assert sum(found["order"][:32]) < sum(found["order"][32:])
    assert "in 1 of" in found["flipped_bit"] and "layers.1.self_attn.k_proj" in found["flipped_bit"]
    if engine == "sglang":
        skipped = "experts.w2_weight" if family == "qwen3_moe" else "down_proj"
        assert f"layers.2.mlp.{skipped}" in found["skipped_tensor"]
        assert found["cached"][0] == 0 and found["cached"][1] >= 39
        assert found["progress"] and set(found["left_behind"]) == {False}
