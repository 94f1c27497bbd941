"""Bytes on each GPU of a trainer stage."""

from typing import Any, NamedTuple

import numpy as np

from areal_hex.costs.hardware import GB
from areal_hex.costs.steps import Tables
from areal_hex.planner.workload import Workload
from areal_hex.spec.cluster import Pool
from areal_hex.spec.plan import LOGIT_CHUNK_TOKENS

TRAINER_RESERVE_GB = {"cuda": 4, "cpu": 0.5}  # the runtime, collectives and one gathered tensor
FRAGMENTATION = 1.1
BUSIEST_EXPERTS = 2  # routing is uneven: a GPU's experts may get this many times their share


class Frame(NamedTuple):
    """What all stages of a trainer share. The search holds many at once, as arrays."""

    dp: Any
    cp: Any
    ep: Any
    pack_tokens: Any
    recompute: Any


class StageMemory(NamedTuple):
    layer_state: Any
    """Of the policy, and of the critic and the reference model if there are any."""
    table_state: Any
    critic_table_state: Any
    held: Any
    """Activations of one layer, for each pack that is on its way through the pipeline."""
    passing: Any
    """What each such pack holds at the stage's ends."""
    working: Any
    table_gradient: Any
    logits: Any
    reserve: Any

    def state(self, layers: Any, tables: Tables) -> Any:
        ends = tables.policy * self.table_state + tables.critic * self.critic_table_state
        return layers * self.layer_state + ends

    def activations(self, layers: Any, tables: Tables, following: Any) -> Any:
        """One-forward-one-backward holds a pack more for each stage `following` this one."""
        head = (following == 0) * (self.logits + (tables.policy > 0) * self.table_gradient)
        waiting = (layers * self.held + self.passing) * (following + 1)
        # The head is done before any layer goes backward, but its room is not reliably reused.
        return FRAGMENTATION * (waiting + self.working + head)

    def total(self, layers: Any, tables: Tables, following: Any) -> Any:
        return (
            self.state(layers, tables) + self.activations(layers, tables, following) + self.reserve
        )

    def most_layers(self, capacity: Any, tables: Tables, following: Any) -> Any:
        each = self.layer_state + FRAGMENTATION * (following + 1) * self.held
        return np.floor((capacity - self.total(0, tables, following)) / each)


def stage_memory(work: Workload, pool: Pool, tp: int, frame: Frame) -> StageMemory:
    shape, size, tokens = work.shape, work.value_bytes, frame.pack_tokens / frame.cp

    algorithm, ranks, on_cpu = work.job.algorithm, tp * frame.cp * frame.dp, pool.device == "cpu"

    # Bytes a parameter. A CPU also holds a checkpoint's snapshot, and what generators fetch.
    def trained(split: int) -> Any:
        # Each copy has weights and 32-bit gradients. All GPUs share out moments and master weights.
        return (size + 4) / split + (8 + 4 * (size < 4) + 12 * on_cpu) / ranks

    def with_reference(split: int) -> Any:
        return trained(split) + 4 * on_cpu + algorithm.needs_reference * size / split

    def state(parameters: float, split: int) -> Any:
        return parameters * (with_reference(split) + algorithm.critic * trained(split))

    # What a token leaves for the backward pass, in values: three at each norm, attention's inputs,
    # its output before and after reordering, and the MLP's gate, up and their product.
    # The models take turns, so only one has any.
    queries, keys = shape.num_attention_heads, shape.num_key_value_heads
    heads = 3 * queries + 2 * keys + shape.qk_norm * (2 * queries + 3 * keys)
    mlp = 3 * shape.mlp_size
    if shape.num_experts:
        busiest = min(BUSIEST_EXPERTS, frame.ep)
        mlp = busiest * shape.num_experts_per_tok * (4 * shape.mlp_size + shape.hidden_size)
    layer = tokens * size * (6 * shape.hidden_size + heads * shape.head_dim + mlp) / tp
    return StageMemory(
        layer_state=state(shape.layer_parameters - shape.expert_parameters, tp)
        + state(shape.expert_parameters, frame.ep),
        table_state=shape.table_parameters * with_reference(tp),
        critic_table_state=shape.table_parameters * trained(tp),
        held=np.where(frame.recompute, tokens * size * shape.hidden_size / tp, layer),
        passing=2 * tokens * size * shape.hidden_size,
        working=layer * (1 + frame.recompute),
        table_gradient=shape.table_parameters / tp * size * (size < 4),  # 32 bits add in place
        logits=LOGIT_CHUNK_TOKENS * shape.vocab_size / tp * (4 + size * (size < 4)),
        reserve=TRAINER_RESERVE_GB[pool.device] * GB,
    )
