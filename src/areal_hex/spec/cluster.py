"""The cluster file: pools of equal nodes, the links between them, and the site's SLURM words."""

import re
import sys
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from areal_hex.spec.documents import (
    AnyCase,
    FilePath,
    Section,
    beside_file,
    read_mapping,
    validate,
)
from areal_hex.spec.errors import suggestion
from areal_hex.spec.gpus import NamedGpu

MAX_POOLS = 32
MAX_NODES = 4096
MAX_GPUS_PER_NODE = 64
MAX_GPUS = 16_384

Role = Literal["controller", "generator", "trainer", "reward"]
Engine = Literal["sglang", "embedded"]


def _matching(pattern: str, wanted: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r:.60} is not {wanted}")
        return text

    return AfterValidator(check)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Text = Annotated[str, BeforeValidator(lambda v: str(v) if type(v) in (int, float) else v)]
Name = Annotated[Text, _matching(r"[A-Za-z0-9][\w.-]{0,63}", "a name of letters, digits and ._-")]
Word = Annotated[Text, _matching(r"[^\x00-\x1f\x7f]{1,1000}", "one line of text")]
TimeLimit = Annotated[Text, _matching(r"(\d+-)?\d+(:\d+){0,2}", "a time such as 2-12:00:00")]
Interpreter = Annotated[
    str, AfterValidator(lambda path, info: str(beside_file(path, info)) if "/" in path else path)
]
Bandwidth = Annotated[float, Field(gt=0, le=1e6)]
Factor = Annotated[float, Field(gt=0, le=1e6)]


class Slurm(Section):
    """The site's own words, which reach sbatch as written."""

    partition: Word | None = None
    gres: Word = "gpu"
    account: Word | None = None
    qos: Word | None = None
    constraint: Word | None = None
    time: TimeLimit | None = None
    nodes: Annotated[tuple[Name, ...], BeforeValidator(_listed)] = ()
    cpus_per_gpu: int = Field(4, ge=1, le=1024)
    memory_gb_per_gpu: float | None = Field(None, gt=0, le=1e6)
    interface: Name | None = None
    setup: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    container: FilePath | None = None

    @model_validator(mode="after")
    def _gres_has_no_count(self) -> Self:
        if re.fullmatch(r"gpu(:[^:]+:\d+|:\d{1,2})", self.gres):
            raise ValueError(
                f"gres '{self.gres}' ends in a count, which each job adds for itself; "
                f"write '{self.gres.rpartition(':')[0]}'"
            )
        return self


class Correction(Section):
    """Factors on the seconds that the cost model gives each kind of work."""

    matrix: Factor = 1
    attention: Factor = 1
    memory: Factor = 1
    logits: Factor = 1
    overhead: Factor = 1
    likely_error: float = Field(0.1, ge=0, le=100)


class Calibration(Section):
    """What `calibrate` measured on a pool."""

    generation: Correction | None = None
    training: Correction | None = None
    send_gb_per_s: Bandwidth | None = None
    swap_gb_per_s: Bandwidth | None = None


class Preemption(Section):
    """What to expect of a node of a preemptible pool."""

    every_hours: float = Field(12, ge=0.01, le=1e6)
    back_minutes: float = Field(15, ge=0, le=1e6)


class Pool(Section):
    gpu: NamedGpu
    nodes: int = Field(1, ge=1, le=MAX_NODES)
    gpus_per_node: int = Field(ge=1, le=MAX_GPUS_PER_NODE)
    usd_per_gpu_hour: float = Field(0, ge=0, le=10_000)
    network_gb_per_s: Bandwidth = 5
    preemptible: bool = False
    preemption: Preemption = Field(default_factory=Preemption)
    device: Annotated[Literal["cuda", "cpu"], AnyCase] = "cuda"
    engine: Annotated[Engine | None, AnyCase] = None
    slurm: Slurm = Field(default_factory=Slurm)
    calibration: Calibration = Field(default_factory=Calibration)

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node

    @model_validator(mode="after")
    def _names_every_node(self) -> Self:
        named = len(set(self.slurm.nodes))
        if named and not named == len(self.slurm.nodes) == self.nodes:
            raise ValueError(
                f"slurm.nodes names {named} different nodes, but nodes is {self.nodes}"
            )
        return self


class Link(Section):
    """Two pools (`h20`) or nodes (`h20/3`) whose link differs from the rest."""

    between: tuple[Text, Text]
    gb_per_s: Bandwidth


class Services(Section):
    """The controller and the reward server. Without `slurm` they run beside the trainer."""

    slurm: Slurm | None = None
    reward_workers: int = Field(4, ge=1, le=1024)
    grading_seconds: float = Field(0.02, gt=0, le=1e6)
    usd_per_cpu_hour: float = Field(0, ge=0, le=10_000)

    @property
    def cpus(self) -> int:
        return self.reward_workers + 1

    @property
    def usd_per_hour(self) -> float:
        return self.cpus * self.usd_per_cpu_hour


class Interpreters(Section):
    """Each role's Python. By default it is the one that runs `launch`."""

    controller: Interpreter | None = None
    generator: Interpreter | None = None
    trainer: Interpreter | None = None
    reward: Interpreter | None = None


class Node(NamedTuple):
    pool: str
    number: int

    def __str__(self) -> str:
        return f"{self.pool}/{self.number}"


class Cluster(Section):
    pools: dict[Name, Pool] = Field(min_length=1, max_length=MAX_POOLS)
    between_pools_gb_per_s: Bandwidth = 1.5
    links: tuple[Link, ...] = ()
    services: Services = Field(default_factory=Services)
    python: Interpreters = Field(default_factory=Interpreters)
    launcher: Annotated[Literal["slurm", "local"], AnyCase] = "slurm"
    templates: FilePath | None = None

    @property
    def gpus(self) -> int:
        return sum(pool.gpus for pool in self.pools.values())

    @property
    def unpriced(self) -> list[str]:
        pools = self.pools.items() if self.launcher == "slurm" else ()
        return [name for name, pool in pools if "usd_per_gpu_hour" not in pool.model_fields_set]

    @cached_property
    def _set_apart(self) -> dict[frozenset[str], float]:
        return {frozenset(link.between): link.gb_per_s for link in self.links}

    @cached_property
    def _ends(self) -> set[str]:
        return {end for link in self.links for end in link.between}

    def changed(self, **fields: Any) -> "Cluster":
        """Unlike `model_copy`, it forgets what is cached. Nothing is checked."""
        own = {name: getattr(self, name) for name in Cluster.model_fields}
        return Cluster.model_construct(**own | fields)

    def with_nodes(self, nodes: Mapping[str, int]) -> "Cluster":
        """Only these pools, with so many nodes each."""
        pools = {
            name: pool.model_copy(update={"nodes": nodes[name]})
            for name, pool in self.pools.items()
            if nodes.get(name)
        }
        links = (x for x in self.links if all(end.partition("/")[0] in pools for end in x.between))
        return self.changed(pools=pools, links=tuple(links))

    def has_own_links(self, node: Node) -> bool:
        return str(node) in self._ends

    def pool_gb_per_s(self, one: str, other: str) -> float:
        usual = self.pools[one].network_gb_per_s if one == other else self.between_pools_gb_per_s
        return self._set_apart.get(frozenset((one, other)), usual)

    def node_gb_per_s(self, one: Node, other: Node) -> float:
        """The most specific entry wins: both nodes, then a node and a pool, then both pools."""
        if one == other:
            return self.pools[one.pool].gpu.link_gb_per_s
        for pairs in ([(str(one), str(other))], [(str(one), other.pool), (one.pool, str(other))]):
            given = [self._set_apart.get(frozenset(pair)) for pair in pairs]
            if any(given):
                return min(filter(None, given))
        return self.pool_gb_per_s(one.pool, other.pool)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.gpus > MAX_GPUS:
            raise ValueError(f"pools hold {self.gpus:,} GPUs, past the limit of {MAX_GPUS:,}")
        if self.launcher == "local" and sum(pool.nodes for pool in self.pools.values()) > 1:
            raise ValueError("`launcher: local` needs one pool of one node")
        for end in sorted(self._ends):
            name, slash, number = end.partition("/")
            if name not in self.pools:
                raise ValueError(f"links: unknown pool '{name}'; {suggestion(name, self.pools)}")
            pool = self.pools[name]
            if slash and number not in map(str, range(pool.nodes)):
                raise ValueError(f"links: no node '{end}'; {name} has 0 to {pool.nodes - 1}")
            if slash and not pool.slurm.nodes:
                raise ValueError(
                    f"links: '{end}' is one node, so jobs must ask for nodes by name; "
                    f"list them in pools.{name}.slurm.nodes"
                )
        return self


def load_cluster(path: Path) -> Cluster:
    cluster = validate(Cluster, read_mapping(path), path)
    if cluster.unpriced:
        print(
            f"warning: {path}: no usd_per_gpu_hour for {', '.join(cluster.unpriced)}, so prices "
            "count those GPUs as free. Fill it in, or write 0 if they are.",
            file=sys.stderr,
        )
    return cluster
