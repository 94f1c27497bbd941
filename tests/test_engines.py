"""Rules 3, 5 and 8 on both engines, with transformers as the reference."""

import contextlib
import json
import os
import shutil
import signal
import socket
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
    ("engine", "family", "tp", "weights"),
    [
        ("embedded", "llama", 1, "plain"),
        ("embedded", "qwen2", 1, "plain"),
        ("embedded", "qwen2", 1, "bf16"),
        ("embedded", "qwen3", 1, "fp8"),
        ("embedded", "qwen3_moe", 1, "fp16"),
        ("embedded", "qwen3_moe", 1, "plain"),
        ("sglang", "llama", 1, "plain"),
        ("sglang", "qwen2", 2, "plain"),  # with a vocabulary and an MLP that SGLang pads
        ("sglang", "qwen3_moe", 2, "plain"),
        ("sglang", "qwen3_moe", 1, "fp8"),
    ],
)
def test_responses_survive_new_weights_with_true_logprobs(
    engine, family, tp, weights, tiny_model, device, tmp_path, request, monkeypatch, capfd
):
    import tiny
    import torch

    if device == "cuda" and torch.cuda.device_count() < tp:
        pytest.skip("NCCL needs a card for each rank")
    real_fp8 = weights == "fp8" and engine == "sglang"
    if real_fp8 and device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no FP8")
    exact = (
        weights not in ("bf16", "fp16")
        and not real_fp8
        and (engine == "embedded" or device == "cpu")
    )
    plan = plan_for(
        tiny_model("qwen3"),
        device,
        engine,
        precision="fp32" if exact else "fp16" if weights == "fp16" else "bf16",
        generation={"max_new_tokens": MOST_TOKENS, "temperature": 1.3},
        placement={"generator_tp": tp},
    )
    # Fewer places than requests, so that some join while others run.
    cache = 448 if engine == "embedded" else 4096  # and too little, so that some are evicted
    replica = plan.generators[0].model_copy(update={"max_running": 8, "kv_tokens": cache})
    run = RunFolder(tmp_path)
    run.plan_file.write_text(plan.model_copy(update={"generators": (replica,)}).to_json())
    write_record(run.info_file, RunInfo(model_folder="", stop_tokens=STOP_TOKENS))
    if real_fp8:  # every rank's matrices must be whole blocks
        wide = {"num_key_value_heads": 4, "moe_intermediate_size": 256, "num_hidden_layers": 3}
        monkeypatch.setitem(tiny.FAMILIES, family, tiny.FAMILIES[family] | wide)
        tiny.save_model(family, run.model, "cuda")
    else:
        shutil.copytree(tiny_model(family), run.model)

    if family == "llama":  # SGLang's own switch, to evict as it does when its cache is full
        monkeypatch.setenv("SGLANG_TEST_RETRACT", "1")
        monkeypatch.setenv("SGLANG_TEST_RETRACT_INTERVAL", "25")
    python = request.getfixturevalue("sglang_python") if engine == "sglang" else sys.executable
    with tempfile.TemporaryDirectory() as scratch, socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))  # without listening, so a call that obeys it is refused
        for name in ("http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        checks = subprocess.Popen(
            [python, Path(__file__).with_name("engine_checks.py"), run.path, device, weights],
            env=os.environ | {"TMPDIR": scratch, "OMP_NUM_THREADS": "1"},
            start_new_session=True,
        )
        try:
            assert checks.wait(600) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(checks.pid, signal.SIGKILL)

    found = json.loads((tmp_path / "found.json").read_text())
    if real_fp8 or weights == "fp16":  # rounding sends a few tokens to another expert
        assert found["mean_gap"] < (0.1 if real_fp8 else 0.005)
    else:
        assert found["worst_gap"] < (1e-4 if exact else 0.2)
    assert found["gap_if_swapped"] > 0.4
    assert any([version for version, _ in spans] == [0, 1] for spans in found["spans"])
    assert all([version for version, _ in spans] == [1] for spans in found["later_spans"])
    for length, last, truncated in found["endings"]:
        assert truncated == (last not in STOP_TOKENS)
        assert length == MOST_TOKENS if truncated else length <= MOST_TOKENS
    assert all(len(dict(spans)) == len(spans) for spans in found["spans"])
    assert max(found["early"]) > 2
    if engine == "embedded" or family == "llama":
        assert found["kept"] and found["recalled"][:12] == [0] * 12
        assert max(found["recalled"]) > 1
        assert sum(found["order"][:32]) < sum(found["order"][32:])
    assert "in 1 of" in found["flipped_bit"] and "layers.1.self_attn.k_proj" in found["flipped_bit"]
    if engine == "sglang":
        skipped = "experts.w2_weight" if family == "qwen3_moe" else "down_proj"
        assert f"layers.2.mlp.{skipped}" in found["skipped_tensor"]
        assert found["cached"][0] == 0 and found["cached"][1] >= 90
        # Whatever the old weights made was in the drafts by the end of the pause.
        assert found["in_pause"] == [dict(spans).get(0, 0) for spans in found["spans"][:12]]
        assert found["progress"]
        assert set(found["ips"]) <= {"127.0.0.1"}  # gloo's and NCCL's
        assert found["paths"] and not any("sglang_loads" in path for path in found["paths"])
        assert device == "cuda" or all(found["paths"].values())  # CUDA has abstract sockets
        assert found["statuses"] == [401, 400] and "100000" in found["oversized"]
        assert not found["key_shown"] and found["key"] not in "".join(capfd.readouterr())


def test_fp8_rounding_keeps_four_bits_and_is_exact_in_bf16():
    import torch

    from areal_hex.generator import fp8

    matrix = torch.randn(200, 300, generator=torch.Generator().manual_seed(0))
    matrix[128:] *= 1e-6
    matrix[:128, 256:] = 0
    values, scales = fp8.quantise(matrix)
    rounded = fp8.dequantise(values, scales, torch.float32)
    assert scales.shape == (2, 3) and torch.equal(rounded, rounded.bfloat16().float())
    floor = matrix.abs().amax(1, keepdim=True) * 1e-4
    assert ((rounded - matrix).abs() <= matrix.abs() / 16 + floor).all()
    assert not torch.equal(rounded, matrix.bfloat16().float())


@pytest.mark.parametrize("words", [384, 97])
def test_tokens_are_drawn_at_their_probabilities(words, device):
    import torch

    from areal_hex.generator.sampler import sample

    probabilities = torch.zeros(2, words, device=device)
    probabilities[0, 5] = 1
    wanted = {0: 0.1, 3: 0.2, words // 2: 0.3, words - 1: 0.4}
    for token, probability in wanted.items():
        probabilities[1, token] = probability
    random = torch.Generator(device).manual_seed(0)
    (first, *tokens), _ = sample(probabilities, [0] + [1] * 10_000, random)
    assert first == 5
    assert {t: tokens.count(t) / 10_000 for t in set(tokens)} == pytest.approx(wanted, abs=0.02)
