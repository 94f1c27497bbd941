"""What launch finds in the model's folder and makes of the data."""

import json
import shutil

import numpy as np
import pytest
from support import plan_for

from areal_hex.launcher.checks import check_model
from areal_hex.launcher.prepare import prepare
from areal_hex.spec.errors import InputError
from areal_hex.spec.model import load_shape
from areal_hex.spec.prompts import Prompts
from areal_hex.spec.run import RunFolder


def prepared(tmp_path, model, prompts, **data):
    (tmp_path / "rows").write_text(
        "\n".join(json.dumps({"prompt": prompt, "answer": 1}) for prompt in prompts)
    )
    data = {"train": tmp_path / "rows", "max_prompt_tokens": 16} | data
    run = RunFolder(tmp_path)
    info = prepare(plan_for(model, "cpu", data=data, generation={"max_new_tokens": 8}), run, print)
    return info, [
        np.frombuffer(Prompts(run.data).tokens(row), np.int32).tolist()
        for row in range(len(prompts))
    ]


def test_the_chat_template_applies_once(tmp_path, tiny_model):
    prompts = ["w5 w6", [{"role": "user", "content": "w5 w6"}], "<start> w5 w6 <end> <start>"]
    info, tokens = prepared(tmp_path, tiny_model(), prompts)
    assert tokens == [[2, 5, 6, 1, 2]] * 3 and info.stop_tokens == [1]


def test_text_can_stay_plain(tmp_path, tiny_model):
    assert prepared(tmp_path, tiny_model(), ["w5 w6"], chat_template=False)[1] == [[5, 6]]


def test_long_prompts_are_named_and_never_dropped(tmp_path, tiny_model):
    with pytest.raises(InputError, match=r"than 16 tokens: rows 1, 3 \(lines 2, 4\).*23 tokens"):
        prepared(tmp_path, tiny_model(), ["w5", "w5 " * 20, "w5", "w5 " * 30])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "RoPE scaling of type 'yarn'"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"intermediate_size": 64}, "should hold model.layers.0.mlp.gate_proj.weight"),
    ],
)
def test_a_model_that_would_train_wrongly_is_refused(change, cause, tmp_path, tiny_model):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | change)
    )
    with pytest.raises(InputError, match=cause):
        check_model(folder, load_shape(str(folder)))


def test_the_shape_counts_what_transformers_builds(tiny_model):
    from tiny import load_reference

    for family in ("llama", "qwen2", "qwen3"):
        assert (
            load_shape(str(tiny_model(family))).parameters
            == load_reference(tiny_model(family)).num_parameters()
        )
