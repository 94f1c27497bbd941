"""`plan.json`: a job, a cluster, where everything runs, and what we predict for it."""

import itertools
import math
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from areal_hex.spec.cluster import Cluster, Engine, Node
from areal_hex.spec.documents import Section, validate
from areal_hex.spec.errors import InputError
from areal_hex.spec.fp8 import fp8_problem
from areal_hex.spec.job import BYTES_PER_VALUE, Job, Precision
from areal_hex.spec.model import ModelShape, read_json

FORMAT = 1

# The runtime keeps to these, and the planner counts on them.
LOGIT_CHUNK_TOKENS = 1024
CHANGES_PER_S = 2e8  # changed weights that a generator patches
FASTEST_TCP_GB_PER_S = 5
CHECKPOINT_BYTES = 12  # a parameter
SAVING_GB_PER_S = 0.5  # of a busy shared file system
FORESEEN_TOKENS = 256  # of a response, that SGLang keeps cache for as it admits one

Device = Annotated[str, Field(pattern=r"^[^/]+/(0|[1-9]\d*)/(0|[1-9]\d*)$")]
Count = Annotated[int, Field(ge=1)]
Method = Literal["best", "paper"]
Bottleneck = Literal["generation", "training", "reward", "staleness"]


def node_of(device: str) -> Node:
    pool, node, _ = device.split("/")
    return Node(pool, int(node))


def context_tokens(job: Job, shape: ModelShape) -> int:
    """The longest sequence that a run of this job can meet."""
    longest = job.data.max_prompt_tokens + job.generation.max_new_tokens
    return min(longest, shape.max_position_embeddings)


def generator_reserve_gb(
    memory_gb: float, shape: ModelShape, precision: Precision, tp: int, fp8: bool = False
) -> float:
    """What a generator leaves on a GPU for activations, CUDA graphs and arriving weights."""
    # A table arrives whole. A checksum stacks one rank's gate and up matrices of a layer.
    stacked = 2 * max(shape.num_experts, 1) * shape.mlp_size * shape.hidden_size / tp
    largest = max(shape.table_parameters, stacked) * BYTES_PER_VALUE[precision]
    largest = max(largest, fp8 * 16 * stacked)  # which it first turns back from FP8
    return max(0.15 * memory_gb, 6) + largest / 1e9


class Stage(Section):
    """`devices` are in rank order: tensor-parallel ranks count fastest, then context, then data."""

    pool: str
    layers: Count
    tp: Count
    dp: Count
    memory_gb: float
    devices: tuple[Device, ...]


class Trainer(Section):
    stages: tuple[Stage, ...] = Field(min_length=1)
    cp: Count = 1
    ep: Count = 1
    pack_tokens: Count
    recompute: bool

    @property
    def devices(self) -> list[str]:
        return [device for stage in self.stages for device in stage.devices]

    @property
    def layer_ranges(self) -> list[range]:
        bounds = itertools.accumulate((stage.layers for stage in self.stages), initial=0)
        return [range(*pair) for pair in itertools.pairwise(bounds)]


class Generator(Section):
    """`number` names it, and is by default its place in the plan. A run never reuses one."""

    number: int | None = Field(None, ge=0, exclude_if=lambda number: number is None)
    pool: str
    engine: Engine
    tp: Count
    max_running: Count
    kv_tokens: Count
    memory_gb: float
    tokens_per_s: float = Field(gt=0)
    devices: tuple[Device, ...]


class Predicted(Section):
    tokens_per_s: float
    upper_bound_tokens_per_s: float
    step_seconds: float
    bottleneck: Bottleneck
    usd_per_hour: float
    usd_per_million_tokens: float
    generation_seconds: float
    training_seconds: float
    weight_seconds: float
    weight_lag_seconds: float
    reward_seconds: float
    run_hours: float
    run_usd: float
    preemption_loss: float = 0
    basis: str
    likely_error: float


class Alternative(NamedTuple):
    """A speed of 0 means that it does not fit."""

    name: str
    tokens_per_s: float = 0
    usd_per_hour: float = 0
    usd_per_million_tokens: float = 0


class Goal(Section):
    """What `plan` was asked for. Planning again, as `--set` may, keeps to it."""

    budget: float | None = Field(None, gt=0)
    target: float | None = Field(None, gt=0)
    method: Method = "best"


class Plan(Section):
    format: Literal[1] = 1
    job: Job
    cluster: Cluster
    shape: ModelShape
    precision: Precision
    goal: Goal = Field(default_factory=Goal)
    trainer: Trainer
    generators: tuple[Generator, ...] = Field(min_length=1)
    predicted: Predicted

    @property
    def context_tokens(self) -> int:
        return context_tokens(self.job, self.shape)

    @property
    def numbered(self) -> dict[int, Generator]:
        return {n if g.number is None else g.number: g for n, g in enumerate(self.generators)}

    @property
    def parts(self) -> list[Stage | Generator]:
        return [*self.trainer.stages, *self.generators]

    @property
    def checkpoint_gb(self) -> float:
        return self.shape.parameters * (1 + self.job.algorithm.critic) * CHECKPOINT_BYTES / 1e9

    @property
    def saving_seconds(self) -> float:
        return self.checkpoint_gb / SAVING_GB_PER_S

    @property
    def shares_device(self) -> bool:
        return self.cluster.gpus == 1

    @property
    def most_changed(self) -> float:
        """Up to this share of changed values, sending the changes is quicker than sending all."""
        senders = {node_of(stage.devices[0]) for stage in self.trainer.stages}
        takers = {node_of(replica.devices[0]) for replica in self.generators}
        links = [self.cluster.node_gb_per_s(a, b) for a in senders for b in takers if a != b]
        if self.precision == "fp32" or not links:
            return 0
        values_per_s = min(*links, FASTEST_TCP_GB_PER_S) * 1e9 / BYTES_PER_VALUE[self.precision]
        return min(CHANGES_PER_S / values_per_s, 1)

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        """People edit plans, so the planner's promises are checked on every load."""
        stages, shape = self.trainer.stages, self.shape
        layers = sum(stage.layers for stage in stages)
        if layers != shape.num_hidden_layers:
            raise ValueError(
                f"stages hold {layers} layers; the model has {shape.num_hidden_layers}"
            )
        if len({stage.dp for stage in stages}) > 1:
            raise ValueError("all stages must have the same dp")
        cp, ep, dp = self.trainer.cp, self.trainer.ep, stages[0].dp
        if problem := shape.layout_problem([stage.tp for stage in stages], cp, ep, dp):
            raise ValueError(problem)
        if self.trainer.pack_tokens < self.context_tokens:
            raise ValueError(f"trainer.pack_tokens is below one sequence of {self.context_tokens}")
        for stage in stages:
            self._check_devices(stage, tp=stage.tp, cp=cp, dp=dp)
        pools = [self.cluster.pools[stage.pool] for stage in stages]
        if len({(pool.device, pool.gpu.vendor) for pool in pools}) > 1:
            raise ValueError("the pools of all stages must have the same device and GPU vendor")
        for generator in self.generators:
            self._check_devices(generator, tp=generator.tp)
            pool = self.cluster.pools[generator.pool]
            splits = generator.engine == "sglang" and shape.generates_with(
                generator.tp, pool.device
            )
            if generator.tp > 1 and not splits:
                raise ValueError(f"{generator.engine} cannot run this model with tp {generator.tp}")
            problem = fp8_problem(shape, self.precision, pool, generator.engine, generator.tp)
            if self.job.generation.fp8 and problem:
                raise ValueError(f"generation.fp8 cannot run on '{generator.pool}': {problem}")
            if generator.kv_tokens < self.context_tokens:
                raise ValueError(f"kv_tokens is below one sequence of {self.context_tokens}")
        if len(self.numbered) < len(self.generators):
            raise ValueError("two generators have the same number")
        used = Counter(d for part in self.parts for d in part.devices)
        device, times = used.most_common(1)[0]
        if times > 1 and not self.shares_device:
            raise ValueError(f"device {device} is used {times} times")
        return self

    def _check_devices(self, part: Stage | Generator, **sizes: int) -> None:
        if len(part.devices) != (needed := math.prod(sizes.values())):
            product = " × ".join(f"{name} {size}" for name, size in sizes.items())
            raise ValueError(f"{product} = {needed} devices, but {len(part.devices)} are listed")
        pool = self.cluster.pools.get(part.pool)
        for rank, device in enumerate(part.devices):
            node, gpu = node_of(device), int(device.rpartition("/")[2])
            in_pool = pool and node.number < pool.nodes and gpu < pool.gpus_per_node
            if not in_pool or node.pool != part.pool:
                raise ValueError(f"there is no device {device} in pool {part.pool}")
            if node != node_of(part.devices[rank - rank % part.tp]):
                raise ValueError(f"the tensor-parallel group of {device} spans two nodes")

    def to_json(self) -> str:
        return self.model_dump_json(indent=1) + "\n"


def check_format(stored: Any, path: Path) -> None:
    found = stored.get("format") if isinstance(stored, dict) else None
    if found != FORMAT:
        raise InputError(
            f"{path}: has format {found}, and this areal-hex reads format {FORMAT}; "
            "if a newer areal-hex wrote it, upgrade"
        )


def load_plan(path: Path) -> Plan:
    stored = read_json(path)
    check_format(stored, path)
    return validate(Plan, stored, path)
