"""Checkpoints as they are published and saved, with transformers as the reference."""

import json
import shutil

import pytest
from support import check_history, cli_json, local_cluster, write_job

from areal_hex.launcher.checks import check_model
from areal_hex.planner.making import make_plan
from areal_hex.spec.cluster import Cluster
from areal_hex.spec.errors import InputError
from areal_hex.spec.job import Job
from areal_hex.spec.model import load_config, load_shape

SIZES = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 96,
    "max_position_embeddings": 4096,
}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4}
TRAINED = {"original_max_position_embeddings": 1024}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def with_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_theta": 5e5, "rope_scaling": LLAMA3 | TRAINED},
        {"rope_parameters": LLAMA3 | TRAINED | {"rope_theta": 5e5}},
        {"rope_parameters": {"rope_theta": 5e5}, "rope_scaling": LLAMA3 | TRAINED},
        {"rope_scaling": LLAMA3},
        {"rope_scaling": LLAMA3 | TRAINED | {"high_freq_factor": 1}},
        {"rope_scaling": LLAMA3 | TRAINED, "original_max_position_embeddings": 256},
        {"model_type": "qwen2", "rope_theta": 1e6, "rope_scaling": None, "attention_bias": True},
        {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": False},
        {"model_type": "qwen3", "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        EXPERTS | {"mlp_only_layers": [], "decoder_sparse_step": 1},
    ],
)
def test_positions_turn_as_in_transformers(settings, tmp_path):
    import torch
    from transformers import AutoConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    from areal_hex.weights.rope import rope_angles

    folder = with_config(tmp_path, SIZES | settings)
    wanted = LlamaRotaryEmbedding(AutoConfig.from_pretrained(folder)).inv_freq.repeat(2)
    found = rope_angles(load_config(folder), 2, torch.device("cpu"))[1]
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "Gemma2ForCausalLM"),
        ({"model_type": "mistral"}, "'mistral' is not supported"),
        (
            {"model_type": "qwen2", "architectures": ["Qwen2ForSequenceClassification"]},
            "Qwen2ForSequenceClassification is not supported",
        ),
        ({"attention_bias": True}, "attention_bias true"),
        ({"hidden_act": "gelu"}, 'hidden_act "gelu"'),
        ({"is_causal": False}, "is_causal false"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "type 'linear'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor 0.5"),
        ({"rope_parameters": {"full_attention": LLAMA3}}, "one set of settings"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor: is required"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        (EXPERTS | {"mlp_only_layers": [0]}, r"mlp_only_layers \[0\]"),
    ],
)
def test_what_we_do_not_compute_is_refused_from_the_config_alone(settings, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        load_shape(str(with_config(tmp_path, SIZES | settings)))


def test_experts_with_a_tied_head_stay_away_from_sglang(tmp_path):
    shape = load_shape(str(with_config(tmp_path, SIZES | EXPERTS | {"tie_word_embeddings": True})))
    job, pool = Job(model=str(tmp_path)), {"gpu": "h100", "gpus_per_node": 1}
    assert make_plan(job, Cluster(pools={"a": pool}), shape).generators[0].engine == "embedded"
    with pytest.raises(InputError, match="without tie_word_embeddings"):
        make_plan(job, Cluster(pools={"a": pool | {"engine": "sglang"}}), shape)


def saved_as(source, folder, change):
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, folder)
    tensors = change(load_file(folder / "model.safetensors"))
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def only_the_head(tensors):
    return {HEAD if name == EMBEDDING else name: tensor for name, tensor in tensors.items()}


def test_weights_are_found_however_they_were_saved(tmp_path, tiny_model):
    import torch
    from tiny import load_reference

    from areal_hex.weights.flat import stored_tensors

    tied, sparse = tiny_model("qwen3"), tiny_model("qwen3_moe")
    stacked = tmp_path / "stacked"
    load_reference(sparse).bfloat16().save_pretrained(
        stacked, save_original_format=False, max_shard_size="100KB"
    )
    assert "experts.gate_up_proj" in (stacked / "model.safetensors.index.json").read_text()
    for plain, other in (
        (sparse, stacked),
        (tied, saved_as(tied, tmp_path / "both", lambda t: t | {HEAD: t[EMBEDDING]})),
        (tied, saved_as(tied, tmp_path / "head", only_the_head)),
    ):
        check_model(other, shape := load_shape(str(plain)))
        with stored_tensors(plain) as wanted, stored_tensors(other) as found:
            assert all(torch.equal(found(name).float(), wanted(name)) for name in shape.tensors())


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("qwen3", lambda t: t | {HEAD: t[EMBEDDING].flip(0)}, "set tie_word_embeddings to false"),
        ("qwen2", only_the_head, f"should hold {EMBEDDING}"),
        ("qwen2", lambda t: t | {HEAD: t[HEAD].char()}, "as I8, which is quantised"),
    ],
)
def test_weights_that_belie_their_config_are_refused(family, change, cause, tmp_path, tiny_model):
    folder = saved_as(tiny_model(family), tmp_path / "model", change)
    with pytest.raises(InputError, match=cause):
        check_model(folder, load_shape(str(folder)))


@pytest.mark.slow
@pytest.mark.device
@pytest.mark.parametrize(
    ("family", "precision", "placement"),
    [("qwen2", "fp16", {}), ("qwen3_moe", "fp32", {"stages": ["box"], "tp": 1, "dp": 2, "ep": 2})],
)
def test_final_is_the_model_that_the_run_ended_with(family, precision, placement, tmp_path, device):
    """From bf16 files, with stacked experts, more rows than words, and defaults for sampling."""
    import torch
    import transformers
    from tiny import load_reference, save_model

    gpus = 3 if placement else 1
    if device == "cuda" and torch.cuda.device_count() < gpus:
        pytest.skip("NCCL needs a card for each rank")
    model, run = tmp_path / "model", tmp_path / "run"
    padded = load_reference(save_model(family, model, device))
    padded.resize_token_embeddings(128, mean_resizing=False)
    padded.generation_config.update(eos_token_id=[1, 7], do_sample=True, top_k=2)
    padded.bfloat16().save_pretrained(model, save_original_format=False)
    job = write_job(
        tmp_path, model, steps=3, max_staleness=0, precision=precision, placement=placement
    )
    cli_json("launch", job, "--cluster", local_cluster(tmp_path, device, gpus), "--run-dir", run)
    metrics, _ = check_history(run, steps=3, prompts=4, max_staleness=0)
    assert max(line["logprob_gap"] for line in metrics) < (0.01 if precision == "fp16" else 1e-4)

    final, loading = transformers.AutoModelForCausalLM.from_pretrained(
        run / "final", output_loading_info=True
    )
    assert not any(loading.values())
    assert final.dtype == (torch.float16 if precision == "fp16" else torch.float32)
    (checkpoint,) = run.glob("checkpoints/*/**/weights")
    shutil.copy(model / "config.json", checkpoint)
    last, first = (load_reference(folder).to(final.dtype) for folder in (checkpoint, model))
    last.model.rotary_emb = final.model.rotary_emb  # which the cast rounded
    tokens = torch.arange(128)[None]
    assert torch.equal(final(tokens).logits, last(tokens).logits)
    assert (final(tokens).logits - first(tokens).logits).abs().mean() > 0.05
    for name in ("generation_config.json", "chat_template.jinja", "tokenizer.json"):
        assert (run / "final" / name).read_bytes() == (model / name).read_bytes()
