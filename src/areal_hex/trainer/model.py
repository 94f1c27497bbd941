"""Megatron's transformer layers, built from a Hugging Face config and fed with packs."""

import importlib.util
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.enums import ModelType
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from torch import Tensor

from areal_hex.spec.architecture import HEAD, Shapes
from areal_hex.spec.model import ModelConfig
from areal_hex.spec.plan import Plan
from areal_hex.trainer.attention import PackedAttention, PackParams
from areal_hex.trainer.experts import forget_routing, mixture_spec
from areal_hex.trainer.fused import Lookup, SwiGLU
from areal_hex.trainer.packing import Pack
from areal_hex.weights.flat import DTYPES
from areal_hex.weights.rope import rope_angles

VALUE_HEAD = "score.weight"


class _Norm(torch.nn.RMSNorm):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel


def _layer_spec(model: ModelConfig, device: torch.device) -> Any:
    qk_norm = model.qk_norm
    if device.type == "cuda" and importlib.util.find_spec("transformer_engine"):
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(qk_layernorm=qk_norm)
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(
            qk_layernorm=qk_norm, normalization="RMSNorm"
        )
        spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = _Norm
    spec.submodules.mlp.keywords["submodules"].activation_func = SwiGLU
    if model.num_experts:
        spec.submodules.pre_mlp_layernorm = _Norm
        spec.submodules.mlp = mixture_spec(device)
    attention = spec.submodules.self_attention.submodules
    attention.core_attention = PackedAttention
    if qk_norm:
        attention.q_layernorm = attention.k_layernorm = _Norm
    return spec


def _transformer_config(model: ModelConfig, plan: Plan, tp: int) -> TransformerConfig:
    stages, dtype = plan.trainer.stages, DTYPES[plan.precision]
    layout = [["decoder"] * stage.layers for stage in stages]
    layout[0].insert(0, "embedding")
    layout[-1].append("loss")
    recompute = {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    }
    experts = {
        "num_moe_experts": model.num_experts,
        "moe_ffn_hidden_size": model.mlp_size,
        "moe_router_topk": model.num_experts_per_tok,
        "moe_router_pre_softmax": not model.norm_topk_prob,
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "alltoall",
        "expert_model_parallel_size": plan.trainer.ep,
        "expert_tensor_parallel_size": 1,
    }
    return TransformerConfig(
        num_layers=model.num_hidden_layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.mlp_size,
        num_attention_heads=model.num_attention_heads,
        num_query_groups=model.num_key_value_heads,
        kv_channels=model.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=model.rms_norm_eps,
        qk_layernorm=model.qk_norm,
        gated_linear_unit=True,
        activation_func=F.silu,
        use_te_activation_func=True,  # which means the module that the layer's spec names
        gradient_accumulation_fusion=True,
        add_bias_linear=False,
        add_qkv_bias=model.model_type == "qwen2",
        hidden_dropout=0.0,
        attention_dropout=0.0,
        perform_initialization=False,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        tensor_model_parallel_size=tp,
        sequence_parallel=tp > 1,
        context_parallel_size=plan.trainer.cp,
        pipeline_model_parallel_size=len(stages),
        pipeline_model_parallel_layout=layout if len(stages) > 1 else None,
        calculate_per_token_loss=True,  # gradients are summed, and left for us to divide
        **(experts if model.num_experts else {}),
        **(recompute if plan.trainer.recompute else {}),
    )


class Model(MegatronModule):
    """This rank's part of the model. The last stage returns hidden states, never logits.

    A critic has one row for a head, which starts at zero and is whole on every rank of that stage.
    """

    def __init__(
        self,
        model: ModelConfig,
        plan: Plan,
        groups: ProcessGroupCollection,
        device: torch.device,
        is_critic: bool,
    ) -> None:
        super().__init__(config := _transformer_config(model, plan, groups.tp.size()))
        self._shape, self.is_critic, self.prefix = model, is_critic, "critic_" * is_critic
        self.model_type = ModelType.encoder_or_decoder
        self.pg_collection, stage = groups, groups.pp.rank()
        self.pre_process, self.post_process = stage == 0, stage == groups.pp.size() - 1
        self.share_embeddings_and_output_weights = model.tie_word_embeddings and not is_critic

        def matrix(rows: int, **marks: bool) -> torch.nn.Parameter:
            values = torch.zeros(rows, model.hidden_size, dtype=config.params_dtype, device=device)
            vars(weight := torch.nn.Parameter(values)).update(marks)
            return weight

        own_words = model.vocab_size // groups.tp.size()
        if self.pre_process:
            self.embedding = matrix(own_words, tensor_model_parallel=True)
        layers = [_layer_spec(model, device)] * plan.trainer.stages[stage].layers
        self.decoder = TransformerBlock(
            config,
            TransformerBlockSubmodules(layers, layer_norm=_Norm),
            pre_process=self.pre_process,
            post_process=self.post_process,
            pg_collection=groups,
        )
        if self.post_process:
            tied = self.share_embeddings_and_output_weights
            if is_critic:
                self.head = matrix(1)
            elif tied and self.pre_process:
                self.head = self.embedding
            else:  # a shared copy does not count in the gradient's norm
                self.head = matrix(own_words, tensor_model_parallel=True, shared=tied)
        for layer in self.decoder.layers if model.num_experts else ():
            layer.mlp.register_forward_hook(forget_routing)
        angles = rope_angles(model, plan.context_tokens, device)[:, None]
        self._cos_sin = [x.to(self.config.params_dtype) for x in (angles.cos(), angles.sin())]
        self.to(device)

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        self.decoder.set_input_tensor(*received)

    def tensors(self, layers: range) -> Shapes:
        """What a checkpoint holds of the stage that has these layers."""
        shapes = self._shape.tensors(layers)
        if self.is_critic and layers.stop == self._shape.num_hidden_layers:
            shapes.pop(HEAD, None)
            shapes[VALUE_HEAD] = (1, self._shape.hidden_size)
        return shapes

    def _embed(self, tokens: Tensor) -> Any:
        tp = self.pg_collection.tp
        rows = Lookup.apply(self.embedding, tokens, tp.rank())[:, None]
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(rows, group=tp)

    def forward(self, pack: Pack) -> Any:
        """Sequence parallelism ends with the stage, as the next one may have another tp."""
        tp, split = self.pg_collection.tp, self.config.sequence_parallel
        if split and not self.pre_process:
            whole = self.decoder.input_tensor
            self.set_input_tensor([tensor_parallel.scatter_to_sequence_parallel_region(whole, tp)])
        cos_sin = tuple(table[pack.positions] for table in self._cos_sin)
        hidden = self.decoder(
            hidden_states=self._embed(pack.tokens) if self.pre_process else None,
            attention_mask=None,
            packed_seq_params=PackParams("sbhd", sequences=pack.sequences, cos_sin=cos_sin),
        )
        if not split:
            return hidden
        return tensor_parallel.gather_from_sequence_parallel_region(
            hidden, tensor_parallel_output_grad=False, group=tp
        )
