"""What launch finds in the model's folder and makes of the data."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from support import plan_for
from tokenizers import ByteLevelBPETokenizer, Tokenizer, models, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from areal_hex.cli.planning import revise
from areal_hex.controller.epochs import row_order
from areal_hex.data.lengths import Ruler
from areal_hex.data.problems import Unusable
from areal_hex.data.templates import FOREIGN, OWN, Template
from areal_hex.launcher import resuming
from areal_hex.launcher.checks import check_model
from areal_hex.launcher.prepare import prepare
from areal_hex.spec.data import Data
from areal_hex.spec.errors import InputError
from areal_hex.spec.model import load_shape
from areal_hex.spec.prompts import Prompts
from areal_hex.spec.records import Outcome
from areal_hex.spec.run import RunFolder, write_record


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


def test_what_marked_prompts_go_without_is_told(tmp_path, tiny_model, capsys):
    prepared(tmp_path, tiny_model(), ["<start> w5 <end> <start>"], prompt_suffix="w6")
    assert "warning: data.prompt_suffix is not added" in capsys.readouterr().out


def test_named_chat_templates_are_copied(tmp_path, tiny_model):
    model = shutil.copytree(tiny_model(), tmp_path / "original")
    (model / "additional_chat_templates").mkdir()
    (model / (name := "additional_chat_templates/tool_use.jinja")).write_text("tools")
    prepared(tmp_path, model, ["w5"])
    assert (RunFolder(tmp_path).model / name).read_text() == "tools"


def test_text_can_stay_plain(tmp_path, tiny_model):
    assert prepared(tmp_path, tiny_model(), ["w5 w6"], chat_template=False)[1] == [[5, 6]]


def test_long_prompts_are_named_and_never_dropped(tmp_path, tiny_model):
    with pytest.raises(
        InputError, match=r"than 16 tokens: rows 1, 3 \(lines 2, 4\).*Row 3: it has 33 tokens"
    ):
        prepared(tmp_path, tiny_model(), ["w5", "w5 " * 20, "w5", "w5 " * 30])


def test_skipped_rows_keep_their_numbers_in_a_mix(tmp_path, tiny_model):
    (tmp_path / "a.csv").write_text("prompt,answer\nw5,5\nw6,\nw7,7")
    (tmp_path / "b.csv").write_text("prompt\nw8")
    a, b = {"path": str(tmp_path / "a.csv")}, {"path": str(tmp_path / "b.csv"), "reward": "r.py:f"}
    data = {"train": [a | {"weight": 1}, b | {"weight": 3}], "eval": [b, a], "skip_unusable": True}
    data |= {"max_prompt_tokens": 16, "chat_template": False}
    plan = plan_for(tiny_model(), "cpu", data=data, generation={"max_new_tokens": 8})
    info = prepare(plan, run := RunFolder(tmp_path), print)
    train, held_out = Prompts(run.data), Prompts(run.eval_data)
    drawn = Counter(row for row, _ in map(row_order(train, plan.job), range(16)))
    assert drawn == {0: 2, 2: 2, 3: 12} and held_out.usable.tolist() == [0, 1, 3]
    assert train.row(2) == ("w7", "7", {"prompt": "w7", "answer": "7"}, 0)
    assert held_out.row(3).source == 1 and held_out.tokens(3) == np.int32(7).tobytes()
    assert train.one_longer_than(1) is None and train.one_longer_than(0) == 0

    run.plan_file.write_text(plan.to_json())
    write_record(run.info_file, info)

    def resumed(*settings):
        resuming.check(run, revise(plan, run.plan_file, None, settings), Outcome("stopped", 0))

    resumed("reward=math")
    with pytest.raises(InputError, match=r"row 0, from .*b.csv, .* by `math` \(no answer"):
        resumed("data.eval=" + json.dumps([b | {"reward": "math"}, a]))
    with pytest.raises(InputError, match=r"a.csv, .* by `code` \(no tests"):
        resumed("reward=code")
    for setting in (
        "data.train=" + json.dumps([a | {"weight": 1}, b | {"weight": 4}]),
        "data.eval=null",
        "data.prompt_suffix=w9",
    ):
        with pytest.raises(InputError, match="cannot change its " + setting.partition("=")[0]):
            resumed(setting)


TEXTS = [
    "What is 12 + 345?",
    " a  b\n\n c\t 1 ",
    "é ﬃ 👩‍🎨 it's",
    "go /no_think",
    "<b>",
    "<tool> x",
]
STEERED = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content FILTER }}<end>{% endfor %}"
    "{% if '/no_think' in messages[-1].content or enable_thinking is false %}no{% endif %}"
    "{% if messages[-1].content.startswith('<tool>') %}tool{% endif %}<assistant>"
)


def byte_level(content_filter=""):
    """A tokenizer that adds a start token, with a template that writes one, as Llama 3 has."""
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(
        TEXTS * 2, 300, special_tokens=["<s>", "<end>"], show_progress=False
    )
    backend = Tokenizer.from_str(trained.to_str())
    backend.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    template = STEERED.replace("FILTER", content_filter)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", chat_template=template
    )


@pytest.mark.parametrize("content_filter", ["", "| trim", "| upper", "| tojson", ".lstrip()"])
@pytest.mark.parametrize("options", [{}, {"enable_thinking": False}])
def test_the_text_is_what_transformers_would_render(content_filter, options):
    tokenizer = byte_level(content_filter)
    data = Data(template_options=options, system_prompt="S", prompt_suffix="! ")
    template = Template(tokenizer, data)
    for text in TEXTS:
        chat = [{"role": "system", "content": "S"}, {"role": "user", "content": text + "! "}]
        wanted = tokenizer.apply_chat_template(chat, tokenize=False, **options)
        assert template.text(text) == (wanted, False)


def test_marked_text_is_not_wrapped_and_starts_once():
    tokenizer = byte_level()
    template, foreign = Template(tokenizer, Data()), "<｜User｜>Q<｜Assistant｜>"
    for prompt, wanted in (
        ("<s><user>Q<end><assistant>", "<s><user>Q<end><assistant>"),
        ("<user>Q<end><assistant>", "<s><user>Q<end><assistant>"),
        ([{"role": "user", "content": "<user>Q<end><assistant>"}], "<s><user>Q<end><assistant>"),
        (foreign, f"<s>{foreign}"),
    ):
        text, add_start = template.text(prompt)
        assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=add_start)) == wanted
    assert template.marked == {OWN: 3, FOREIGN: 1}
    for texts in (("S", "<user>Q<end><assistant>"), ("S", foreign), ("S<end>", "Q")):
        with pytest.raises(Unusable, match="would nest them"):
            template.text([{"role": "user", "content": text} for text in texts])
    with pytest.raises(InputError, match="has no `enable_thinkng`"):
        Template(tokenizer, Data(template_options={"enable_thinkng": False}))


def test_a_prompt_fits_exactly_if_its_tokens_do():
    backend = byte_level().backend_tokenizer
    for text in (*TEXTS, " ".join(TEXTS), TEXTS[0] * 4, "".join(TEXTS)):
        tokens = len(backend.encode(text).ids)
        assert Ruler(backend, 300, tokens, "").at_most(text, add_start=True) == tokens
        for limit in (tokens + 3, 999):
            assert tokens <= Ruler(backend, 300, limit, "").at_most(text, add_start=True) <= limit
        with pytest.raises(Unusable, match=f"it has {tokens} tokens"):
            Ruler(backend, 300, tokens - 1, "").at_most(text, add_start=True)
    with pytest.raises(Unusable, match="vocabulary"):
        Ruler(backend, 258, 999, "").at_most(TEXTS[0], add_start=True)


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


def test_white_space_that_makes_no_token_makes_no_prompt_too_long():
    words = Tokenizer(models.WordLevel({"a": 0}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    assert Ruler(words, vocabulary=1, limit=10, fix="").at_most("a  " * 10, add_start=False) == 10
