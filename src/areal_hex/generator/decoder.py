"""The embedded engine's model: Llama and the Qwens, for inference."""

import functools
from array import array
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from areal_hex.generator.cache import SCRATCH_SLOT, Attend, Cache, Feed, pages_for
from areal_hex.generator.matrices import PackedWeights, ResidentWeights, linear
from areal_hex.spec.architecture import EMBEDDING, HEAD
from areal_hex.spec.model import ModelConfig
from areal_hex.spec.plan import Generator, Plan
from areal_hex.weights.flat import DTYPES
from areal_hex.weights.rope import rope_angles


def has_fixed_addresses(device: torch.device) -> bool:
    """Whether passes come in a few sizes and weights stay in place, as CUDA graphs need."""
    return device.type == "cuda"


def _graph_size(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16 and so on."""
    return size + -size % (1 << max(size.bit_length() - 2, 0))


class Decoder:
    def __init__(
        self, config: ModelConfig, plan: Plan, replica: Generator, device: torch.device
    ) -> None:
        self._config, self._device = config, device
        dtype, fp8, fixed = (
            DTYPES[plan.precision],
            plan.job.generation.fp8,
            has_fixed_addresses(device),
        )
        self.weights = ResidentWeights(fp8, device) if fixed else PackedWeights(fp8)
        self.cache = Cache(config, replica.kv_tokens, dtype, device)
        angles = rope_angles(config, plan.context_tokens, device)[:, None]
        self._cos, self._sin = angles.cos().to(dtype), angles.sin().to(dtype)
        self._sin[..., : config.head_dim // 2] *= -1
        # A decoding pass reads the first buffer and writes the second.
        most_reads = _graph_size(replica.max_running * (pages_for(plan.context_tokens) + 1))
        most_rows = _graph_size(replica.max_running)
        self._inputs = torch.empty(3 * (most_rows + most_reads), dtype=torch.int64, device=device)
        self._hidden = self._cos.new_empty(most_rows, config.hidden_size)
        self._in_graphs = fixed and not config.num_experts  # routing asks the host
        self._graphs: dict[tuple[int, int], Callable[[], None]] = {}
        self._graph_memory = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def prefill(self, feeds: list[Feed]) -> None:
        """Fill the cache in one packed pass. A feed may read what an earlier one writes."""
        inputs = [
            column
            for feed in feeds
            for column in zip(feed.tokens, feed.positions(), feed.slots(), strict=True)
        ]
        attend = self.cache.prefill_attention(feeds)
        self._forward(torch.tensor(inputs, device=self._device).T, attend, predicts=False)

    def decode(self, feeds: list[Feed], temperature: float) -> Tensor:
        """The next token's probabilities, for feeds of one token each."""
        tokens, positions, slots, rows, pages, filled = (array("q") for _ in range(6))
        for row, feed in enumerate(feeds):
            tokens.extend(feed.tokens)
            positions.extend(feed.positions())
            slots.extend(feed.slots())
            own_pages, own_filled = feed.reads()
            rows += array("q", [row]) * len(own_pages)
            pages += own_pages
            filled += own_filled
        count, reads = len(tokens), len(rows)
        if self._in_graphs:
            count, reads = _graph_size(count), _graph_size(reads)
        # A spare row writes to the scratch page, and a spare read takes no token of its page.
        inputs = array("q")
        for part, size, spare in (
            (tokens, count, 0), (positions, count, 0), (slots, count, SCRATCH_SLOT),
            (rows, reads, 0), (pages, reads, pages[0]), (filled, reads, 0),
        ):  # fmt: skip
            inputs += part + array("q", [spare]) * (size - len(part))
        self._inputs[: len(inputs)] = torch.frombuffer(inputs, dtype=torch.int64)
        run: Callable[[], None] = functools.partial(self._decode, count, reads)
        if self._in_graphs and self._graph_memory:
            run = self._graphs[count, reads] = self._graphs.get((count, reads)) or self._capture(
                run
            )
        run()
        logits = linear(self._hidden[: len(feeds)] / temperature, self.weights.live[HEAD])
        return logits.softmax(-1, dtype=torch.float32)

    def _capture(self, run: Callable[[], None]) -> Callable[[], None]:
        run()  # libraries set themselves up at their first call, and a pass can be repeated
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._graph_memory, capture_error_mode="thread_local"):
            run()
        return graph.replay

    def _decode(self, count: int, reads: int) -> None:
        inputs = self._inputs[: 3 * (count + reads)].split([3 * count, reads, reads, reads])
        attend = self.cache.decode_attention(count, *inputs[1:])
        x = self._forward(inputs[0].view(3, count), attend, predicts=True)
        self._hidden[:count] = self._norm(x, "model.norm.")

    def _norm(self, x: Tensor, at: str) -> Tensor:
        weight = self.weights.live[at + "weight"]
        return F.rms_norm(x, weight.shape, weight, self._config.rms_norm_eps)

    def _linear(self, x: Tensor, at: str) -> Tensor:
        return linear(x, self.weights.live[at + "weight"], self.weights.live.get(at + "bias"))

    def _mlp(self, x: Tensor, at: str) -> Tensor:
        gate, up = self._linear(x, at + "gate_up_proj.").chunk(2, 1)
        return self._linear(F.silu(gate).mul_(up), at + "down_proj.")

    def _experts(self, x: Tensor, at: str) -> Tensor:
        each = self._config.num_experts_per_tok
        shares, chosen = self._linear(x, at + "gate.").softmax(-1, dtype=torch.float32).topk(each)
        if self._config.norm_topk_prob:
            shares /= shares.sum(-1, keepdim=True)
        counts = chosen.flatten().bincount().tolist()
        outputs = x.new_empty(chosen.numel(), x.shape[1])
        for expert, choices in enumerate(chosen.flatten().argsort().split(counts)):
            if len(choices):
                outputs[choices] = self._mlp(x[choices // each], f"{at}experts.{expert}.")
        return (outputs.unflatten(0, (-1, each)) * shares[..., None]).sum(1)

    def _forward(self, inputs: Tensor, attend: Attend, predicts: bool) -> Tensor:
        """Tokens that predict nothing need no more of the last layer than its keys and values."""
        config, (tokens, positions, slots) = self._config, inputs
        heads, kv_heads, dim = (
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
        )
        mlp = self._experts if config.num_experts else self._mlp
        cos, sin, write = self._cos[positions], self._sin[positions], self.cache.writer(slots)
        x = self.weights.live[EMBEDDING][tokens]
        for layer in range(config.num_hidden_layers):
            at = f"model.layers.{layer}."
            qkv = self._linear(self._norm(x, at + "input_layernorm."), at + "self_attn.qkv_proj.")
            qkv = qkv.view(-1, heads + 2 * kv_heads, dim)
            queries, keys, values = qkv.split_with_sizes([heads, kv_heads, kv_heads], 1)
            if config.qk_norm:
                queries.copy_(self._norm(queries, at + "self_attn.q_norm."))
                keys.copy_(self._norm(keys, at + "self_attn.k_norm."))
            qk = qkv[:, : heads + kv_heads]
            torch.addcmul(qk * cos, qk.roll(dim // 2, -1), sin, out=qk)
            write(layer, keys, values)
            if predicts or layer + 1 < config.num_hidden_layers:
                x += self._linear(attend(layer, queries).flatten(1), at + "self_attn.o_proj.")
                x += mlp(self._norm(x, at + "post_attention_layernorm."), at + "mlp.")
        return x
