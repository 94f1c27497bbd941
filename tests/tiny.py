"""Tiny random models, and plain transformers as the reference for them."""

import numpy as np
import tokenizers
import torch
import transformers

transformers.logging.disable_progress_bar()

END = 1
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 96,
    "max_position_embeddings": 512,
}
TEMPLATE = (
    "{% for m in messages %}<start> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<start>{% endif %}"
)
FAMILIES = {
    "llama": {
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "qwen2": {"tie_word_embeddings": False},
    "qwen3": {"tie_word_embeddings": True, "head_dim": 16},
    "qwen3_moe": {
        "tie_word_embeddings": False,
        "head_dim": 16,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
}


def save_model(family, folder, device, **changes):
    options = SHAPE | FAMILIES[family] | changes
    options["initializer_range"] = 0.1
    if device == "cuda":  # SGLang's attention kernels start at heads of 64
        options |= {
            "hidden_size": 256,
            "intermediate_size": 512,
            "head_dim": 64,
            "initializer_range": 0.035,
        }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, eos_token_id=END, bos_token_id=2, **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # equal norms and zero biases would hide a mix-up
            parameter.data += 0.1 * torch.randn_like(parameter)
        parameter.data = parameter.data.bfloat16().float()  # both precisions start the same
    model.save_pretrained(folder)

    words = ["<unk>", "<end>", "<start>", *(f"w{n}" for n in range(3, config.vocab_size))]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "<unk>")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="<unk>",
        eos_token="<end>",
        bos_token="<start>",
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    return folder


def load_reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def reference_logprobs(model, prompt, response, temperature):
    prompt, response = (
        np.frombuffer(x, np.int32).tolist() if isinstance(x, bytes) else x
        for x in (prompt, response)
    )
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(response)), response]
