"""From counts to devices: METIS picks the nodes, so the trainer's traffic stays on fast links.

The graph has a vertex for each node, into which its GPUs and their internal links are contracted,
and edges that weigh what the network carries. A light cut leaves the fast links inside the parts.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from areal_hex.costs.steps import block_gpus
from areal_hex.planner.pipelines import Pipeline
from areal_hex.planner.replicas import Kind
from areal_hex.spec.cluster import Cluster, Node

HEAVIEST_EDGE = 1000


def _bisect(speeds: np.ndarray, size: int) -> np.ndarray:
    """A mask of exactly `size` vertices that are well linked among themselves."""
    import pymetis

    count = len(speeds)
    weights = np.ceil(speeds / speeds.max() * HEAVIEST_EDGE).astype(np.int64)
    others = ~np.eye(count, dtype=bool)
    graph = pymetis.CSRAdjacency(np.arange(count + 1) * (count - 1), np.nonzero(others)[1])
    shares = [size / count, 1 - size / count]
    cut = pymetis.part_graph(
        2, graph, eweights=weights[others], tpwgts=shares, options=pymetis.Options(seed=0)
    )
    parts = np.array(cut.vertex_part)

    def trimmed(inside: np.ndarray) -> np.ndarray:
        # METIS balances only roughly, and a cut says nothing of the links within a part.
        if not inside.any():
            inside[weights.sum(1).argmax()] = True
        while inside.sum() < size:
            inside[np.where(inside, -1, weights @ inside).argmax()] = True
        for _ in range(count):
            pull = weights @ inside
            weakest = np.where(inside, pull, pull.max() + 1).argmin()
            offers = np.where(inside, -1, pull - weights[:, weakest])
            if inside.sum() == size:
                if offers.max() <= pull[weakest]:
                    break
                inside[offers.argmax()] = True
            inside[weakest] = False
        return inside

    return max((trimmed(parts == side) for side in (0, 1)), key=lambda m: weights[m][:, m].sum())


def _node_order(cluster: Cluster, name: str, sizes: set[int]) -> list[int]:
    """The pool's nodes, in an order whose first so many are well linked, for each of `sizes`."""
    nodes = [Node(name, number) for number in range(cluster.pools[name].nodes)]
    special = [node for node in nodes if cluster.has_own_links(node)]
    if not special:  # equal links make every cut equally good
        return list(range(len(nodes)))
    plain = next((node for node in nodes if not cluster.has_own_links(node)), None)
    speeds = np.full((len(nodes), len(nodes)), cluster.pool_gb_per_s(name, name), float)
    for one in special:
        if plain:
            speeds[one.number] = speeds[:, one.number] = cluster.node_gb_per_s(one, plain)
    for one, other in itertools.permutations(special, 2):
        speeds[one.number, other.number] = cluster.node_gb_per_s(one, other)
    # A slow way out of the pool weakens all of a node's edges.
    for other in (Node(pool, 0) for pool in cluster.pools if pool != name):
        usual = cluster.pool_gb_per_s(name, other.pool)
        for one in special:
            share = min(cluster.node_gb_per_s(one, other) / usual, 1)
            speeds[one.number] *= share
            speeds[:, one.number] *= share
    np.fill_diagonal(speeds, 0)

    order, within = np.arange(len(nodes)), len(nodes)
    for size in sorted(sizes - {0, within}, reverse=True):
        members = order[:within]
        inside = _bisect(speeds[members][:, members], size)
        order[:within], within = np.concatenate([members[inside], members[~inside]]), size
    return order.tolist()


def place(
    cluster: Cluster, pipeline: Pipeline, replicas: Sequence[Kind] = ()
) -> tuple[list[list[str]], list[list[str]]]:
    """The devices of each stage and replica. Within a pool, replicas must come largest first."""
    if cluster.gpus == 1:
        device = f"{pipeline.kinds[0].pool}/0/0"
        return [[device]], [[device] for _ in replicas]
    frame = pipeline.frame
    used: dict[str, list[int]] = {name: [] for name in cluster.pools}  # GPUs on each node begun
    sizes: dict[str, set[int]] = {name: set() for name in cluster.pools}

    def take(name: str, count: int, node: int) -> list[tuple[int, int]]:
        """From the first node that has room, counting from `node`."""
        nodes, most = used[name], cluster.pools[name].gpus_per_node - count
        while node < len(nodes) and nodes[node] > most:
            node += 1
        nodes += [0] * (node == len(nodes))
        nodes[node] += count
        return [(node, gpu) for gpu in range(nodes[node] - count, nodes[node])]

    parts: list[tuple[str, list[tuple[int, int]]]] = []
    for (name, tp), fresh in zip(pipeline.kinds[::-1], pipeline.fresh[::-1], strict=True):
        block, taken = block_gpus(cluster.pools[name], tp, frame.cp, frame.ep), []
        used[name] += [0] * fresh
        for _ in range(tp * frame.cp * frame.dp // block):
            taken += take(name, block, max(len(used[name]) - 1, 0))
        parts.insert(0, (name, taken))
        sizes[name].add(len(used[name]))
    for (name, tp), alike in itertools.groupby(replicas):
        node = 0
        for _ in alike:
            parts.append((name, take(name, tp, node)))
            node = parts[-1][1][0][0]

    orders = {n: _node_order(cluster, n, sizes[n] | {len(used[n])}) for n in used if used[n]}
    devices = [[f"{name}/{orders[name][node]}/{gpu}" for node, gpu in got] for name, got in parts]
    return devices[: len(pipeline.kinds)], devices[len(pipeline.kinds) :]
