"""The parts of a cluster that a run may keep to, so as to stay off its slow links."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from areal_hex.costs.links import IN_NODE
from areal_hex.costs.steps import standing_for
from areal_hex.planner.workload import Workload
from areal_hex.spec.cluster import Cluster, Link, Node

FAST_SETS = 3


class Reach(NamedTuple):
    """Arrays run over the workload's pools."""

    nodes: np.ndarray
    node_gpus: np.ndarray
    kept: np.ndarray
    """GPUs that the trainer may not have."""
    links: np.ndarray
    slowest: float
    twin: np.ndarray
    """The nearest earlier pool that differs only in its name, or else the pool itself."""


def _cliques(joined: np.ndarray) -> set[frozenset[int]]:
    """The largest sets of pools that are all joined to each other."""
    found: set[frozenset[int]] = {frozenset()}
    for pool, row in enumerate(joined):
        found |= {frozenset(p for p in clique if row[p]) | {pool} for clique in found}
        found = {clique for clique in found if not any(clique < other for other in found)}
    return found


def _twins(work: Workload, nodes: np.ndarray, links: np.ndarray) -> np.ndarray:
    pins, twin = work.job.placement, np.arange(len(nodes))
    alike = [
        (count, name in (pins.generator_pools or ()), pool.model_copy(update={"slurm": None}))
        for count, (name, pool) in zip(nodes, work.pools.items(), strict=True)
    ]
    for one, other in () if pins.stages else itertools.combinations(range(len(nodes)), 2):
        if alike[one] == alike[other]:
            swapped = np.arange(len(nodes))
            swapped[[one, other]] = other, one
            if np.array_equal(links, links[swapped][:, swapped]):
                twin[other] = one
    return twin


def reaches(work: Workload) -> list[Reach]:
    """The whole cluster first. One collective library spans a trainer, so vendors take turns."""
    pools = list(work.pools.values())
    links = np.array([[work.cluster.pool_gb_per_s(a, b) for b in work.pools] for a in work.pools])
    every, node = np.array([(pool.nodes, pool.gpus_per_node) for pool in pools]).T
    parts: dict[tuple[int, ...], float] = {}
    for speed in [*np.unique(links).tolist(), IN_NODE]:
        for clique in sorted(map(sorted, _cliques(links >= speed))):
            nodes = np.where(links.diagonal() >= speed, every, 1) * np.isin(
                range(len(pools)), clique
            )
            parts[tuple(nodes)] = speed
    families = [(pool.device, pool.gpu.vendor) for pool in pools]
    trains = np.array([name not in work.not_training for name in work.pools])
    return [
        Reach(
            nodes,
            node,
            nodes * node * ~(trains & [other == family for other in families]),
            links,
            speed,
            _twins(work, nodes, links),
        )
        for nodes, speed in ((np.array(part), speed) for part, speed in parts.items())
        for family in dict.fromkeys(itertools.compress(families, nodes * trains))
    ]


def _without(counts: dict[Node, int], slow: list[tuple[Node, Node]]) -> Counter[str]:
    """The nodes of each pool that remain once few are dropped and no `slow` pair is left."""
    counts = dict(counts)
    while slow:
        blame: Counter[Node] = Counter()
        for one, other in slow:
            blame.update({one: counts[other], other: counts[one]})
        del counts[worst := max(blame, key=lambda node: blame[node] / counts[node])]
        slow = [pair for pair in slow if worst not in pair]
    return Counter(node.pool for node, count in counts.items() for _ in range(count))


def evened(cluster: Cluster) -> list[Cluster]:
    """Clusters whose nodes all have their pool's links. No plan can beat the first one's best.

    Where single nodes are set apart, these are: every link at its best, and at its worst; then,
    with the best links, all but the slow nodes, and the fastest nodes alone.
    """
    if not any("/" in end for link in cluster.links for end in link.between):
        return [cluster]
    every = (Node(name, n) for name, pool in cluster.pools.items() for n in range(pool.nodes))
    counts, by_pools = standing_for(cluster, every), defaultdict(list)
    speeds = {pair: cluster.node_gb_per_s(*pair) for pair in itertools.combinations(counts, 2)}
    usual = {pair: cluster.pool_gb_per_s(pair[0].pool, pair[1].pool) for pair in speeds}
    for (one, other), speed in speeds.items():
        by_pools[one.pool, other.pool].append(speed)
    fast = sorted({speed for pair, speed in speeds.items() if speed > usual[pair]})[-FAST_SETS:]
    parts = [
        _without(counts, [pair for pair, speed in speeds.items() if speed < (least or usual[pair])])
        for least in (None, *fast)
    ]

    def even(nodes: Counter[str], choose: Callable[[list[float]], float]) -> Cluster:
        links = [Link(between=pair, gb_per_s=choose(some)) for pair, some in by_pools.items()]
        return cluster.changed(links=tuple(links)).with_nodes(nodes)

    whole = _without(counts, [])
    smaller = [even(nodes, max) for nodes in parts if nodes != whole]
    return [even(whole, max), even(whole, min), *(part for part in smaller if part.gpus > 1)]
