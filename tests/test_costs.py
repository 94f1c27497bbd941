"""The cost model keeps to physics, and `estimate` reads tables as people save them."""

import csv
import io
import json
import sys

import numpy as np
import pytest

from areal_hex.cli.main import main
from areal_hex.costs.generation import decode_cost
from areal_hex.costs.training import update_seconds
from areal_hex.estimate.cases import Decode, Train, usual_pool
from areal_hex.spec.architecture import Architecture
from areal_hex.spec.gpus import CATALOGUE

DENSE = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 100_000,
    "max_position_embeddings": 32768,
}
SPARSE = DENSE | {"model_type": "mixtral", "num_local_experts": 16, "num_experts_per_tok": 2}
DECODE = {"dtype": "bf16", "tp": 1, "batch": 32, "prompt_tokens": 500, "response_tokens": 2000}
TRAIN = {"dtype": "bf16", "tp": 2, "pp": 2, "dp": 4}
TRAIN |= {"micro_batch": 1, "global_batch": 64, "seq_len": 4096}
TABLE = (
    "engine,gpu,model,dtype,tp,batch,prompt_tokens,response_tokens\n"
    "sglang,h100,dense,bf16,1,32,500,2000\n"
    "vllm,a40,sparse,bf16,4,8,500,2000\n"
)


def speed(kind, shape=DENSE, gpu="h100", **changes):
    case = kind(gpu="", model="", **(DECODE if kind is Decode else TRAIN) | changes)
    return case.tokens_per_s(Architecture(**shape), usual_pool(gpu))


@pytest.mark.parametrize("gpu", CATALOGUE)
def test_no_gpu_beats_its_data_sheet_or_falls_far_below_it(gpu):
    sheet, model = usual_pool(gpu).gpu, Architecture(**DENSE)
    multiplied = model.parameters - model.table_parameters
    reading = sheet.memory_gb_per_s * 1e9 / (2 * multiplied)
    assert 0.25 < speed(Decode, gpu=gpu, batch=1) / reading < 1
    computing = sheet.tflops * 1e12 / (6 * multiplied)
    assert 0.3 < speed(Train, gpu=gpu, tp=1, pp=1, dp=1) / computing < 1


@pytest.mark.parametrize("shape", [DENSE, SPARSE])
@pytest.mark.parametrize("tp", [1, 8])
def test_a_pass_grows_with_its_batch_and_is_linear_in_the_cache(shape, tp):
    cost = decode_cost(Architecture(**shape), usual_pool("h20"), "sglang", "bf16", tp)
    running = np.arange(1, 2000)
    empty, some, more = (cost.pass_seconds(running, running * each) for each in (0, 1000, 2000))
    assert (np.diff(empty) > 0).all() and (np.diff(running / empty) > 0).all()
    assert (some > empty).all() and more - some == pytest.approx(some - empty)
    assert cost.pass_seconds(7, 7000) == pytest.approx(some[6])


@pytest.mark.parametrize(
    ("kind", "slower"),
    [
        (Decode, {"prompt_tokens": 8000}),
        (Decode, {"shape": DENSE | {"num_key_value_heads": 32}}),
        (Decode, {"shape": SPARSE}),
        (Decode, {"dtype": "fp32"}),
        (Train, {"recompute": "full"}),
        (Train, {"seq_len": 32768}),
        (Train, {"global_batch": 8}),
        (Train, {"gpu": "h800"}),
    ],
)
def test_what_must_be_slower_is(kind, slower):
    assert speed(kind, **slower) < 0.97 * speed(kind)


def test_fp8_helps_and_splitting_costs():
    for kind in (Decode, Train):
        assert 1.1 < speed(kind, dtype="fp8") / speed(kind) < 2
    assert 1 < speed(Decode, tp=4) / speed(Decode) < 4
    assert 1 < speed(Train, cp=2) / speed(Train) < 2


def test_a_small_batch_reads_only_its_own_experts():
    one, many = (speed(Decode, batch=n) / speed(Decode, SPARSE, batch=n) for n in (1, 64))
    assert one < 2.5 and many > 5


def test_an_update_takes_arrays_and_suffers_from_a_slow_link():
    fast, slow = (
        update_seconds(
            usual_pool("h100"), "bf16", parameters=1e9, replicas=np.array([1, 8]), gb_per_s=link
        )
        for link in (100, 5)
    )
    assert slow[0] == fast[0] and slow[1] > 10 * fast[1]


@pytest.fixture
def estimate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models/sparse").mkdir(parents=True)
    (tmp_path / "models/dense.json").write_text(json.dumps(DENSE))
    (tmp_path / "models/sparse/config.json").write_text(json.dumps(SPARSE))

    def run(table, *arguments, expect=0):
        (tmp_path / "cases.csv").write_bytes(table if isinstance(table, bytes) else table.encode())
        monkeypatch.setattr(sys, "argv", ["areal-hex", "estimate", "cases.csv", *arguments])
        with pytest.raises(SystemExit) as exited:
            main()
        out, err = capsys.readouterr()
        assert exited.value.code == expect, err
        if expect:
            return err
        return json.loads(out) if "--json" in arguments else list(csv.DictReader(io.StringIO(out)))

    return run


def predictions(rows):
    return [float(row["predicted_tokens_per_s"]) for row in rows]


def test_estimate_adds_the_prediction_and_its_basis(estimate):
    measured, unmeasured = rows = estimate(TABLE)
    assert list(measured)[:8] == TABLE.partition("\n")[0].split(",")
    assert predictions(rows)[0] == pytest.approx(speed(Decode), rel=1e-5)
    assert (measured["basis"], unmeasured["basis"]) == ("published results", "data sheet")
    assert 0 < float(measured["likely_error"]) < float(unmeasured["likely_error"])
    assert predictions(estimate(TABLE, "--json")) == predictions(rows)


def test_estimate_ignores_measurements_and_keeps_text_as_text(estimate):
    case = {"gpu": "h100", "model": "dense", **TRAIN, "tokens_per_s": -1, "source": "=1+1"}
    (row,) = estimate(f"{','.join(case)}\n{','.join(map(str, case.values()))}\n")
    assert predictions([row]) == [pytest.approx(speed(Train), rel=1e-5)]
    assert (row["tokens_per_s"], row["source"]) == ("-1", "'=1+1")


@pytest.mark.parametrize("arguments", [[], ["--json"]])
def test_estimate_writes_utf_8_in_an_ascii_locale(estimate, tmp_path, monkeypatch, arguments):
    (tmp_path / "cases.csv").write_bytes(TABLE.replace("vllm", "größe").encode())
    monkeypatch.setattr(sys, "argv", ["areal-hex", "estimate", "cases.csv", *arguments])
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
    with pytest.raises(SystemExit):
        main()
    out.flush()
    assert "größe".encode() in out.buffer.getvalue()


def test_estimate_takes_gpus_and_corrections_from_a_cluster(estimate, tmp_path):
    twice = dict.fromkeys(("matrix", "attention", "memory", "logits", "overhead"), 2)
    gpu = CATALOGUE["h100"] | {"name": "new"}
    pools = {
        "plain": {"gpu": gpu, "gpus_per_node": 8},
        "slow": {"gpu": gpu, "gpus_per_node": 8, "calibration": {"generation": twice}},
    }
    (tmp_path / "cluster.yaml").write_text(json.dumps({"pools": pools}))
    for name, share, basis in (("new", 1, "data sheet"), ("slow", 0.5, "this cluster")):
        row = estimate(TABLE.replace("h100", name), "--cluster", "cluster.yaml", "--json")[0]
        assert row["predicted_tokens_per_s"] == pytest.approx(share * speed(Decode), rel=1e-5)
        assert row["basis"] == basis


@pytest.mark.parametrize(
    "table",
    [
        TABLE.replace(",", ";"),
        TABLE.replace(",", "\t").upper(),
        TABLE.replace(",", ", ").replace("bf16", "FP16").replace("2000", "2000.0"),
        "\ufeffMy cases\r\n\r\n" + TABLE.replace("\n", "\r\n,,,\r\n"),
    ],
)
def test_a_table_saved_another_way_gives_the_same(estimate, table):
    assert predictions(estimate(table)) == predictions(estimate(TABLE))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.replace("h100", "h1000"), "line 2: gpu: unknown GPU 'h1000'; did you mean 'h100'"),
        (TABLE.replace("sparse", "spars"), "line 3: model: there is no models/spars.json"),
        (TABLE.replace(",32,", ",0,"), "line 2: batch: should be greater than or equal to 1"),
        (TABLE.replace(",32,", ",,"), "line 2: batch: is required"),
        (TABLE.replace("2000", "2,000"), "line 2: has 9 cells under 8 columns"),
        (TABLE.replace("2000", "2.000"), "line 2: response_tokens: '2.000' may be in thousands"),
        (TABLE.replace("batch", "size"), "also needs the columns batch"),
        (TABLE.replace("engine", "TP"), "'tp' is given twice"),
        (TABLE.partition("\n")[0], "has 0 rows"),
        (TABLE.encode("utf-16"), "save it as CSV in UTF-8"),
        ("", "found no header"),
        (
            f"gpu,model,gpus,{','.join(TRAIN)}\nh100,dense,8,{','.join(map(str, TRAIN.values()))}",
            "tp 2 × pp 2 × cp 1 × dp 4 = 16, but gpus is 8",
        ),
    ],
)
def test_a_bad_table_names_its_fault(estimate, table, message):
    assert message in estimate(table, expect=2)
