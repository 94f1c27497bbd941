"""Who gets weights from whom: a binary tree over a pool's nodes, and another within each node."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from areal_hex.spec.cluster import Node

DEPUTIES = 3


def _ancestors(tree: list[int], member: int) -> Iterator[int]:
    place = tree.index(member)
    while place:
        place = (place - 1) // 2
        yield tree[place]


def relays_of(nodes: Sequence[Node], index: int) -> list[int]:
    """The generators that one asks before the trainer, in order. `nodes` has each one's node.

    After its ancestors come the pool's first few, so that only one of them goes to the trainer when
    the root fails. All come before it in one order, so no two ever wait for each other.
    """
    mates = defaultdict(list)
    for other, node in enumerate(nodes):
        if node.pool == nodes[index].pool:
            mates[node].append(other)
    own, heads = mates[nodes[index]], [members[0] for members in mates.values()]
    order = heads + [other for members in mates.values() for other in members[1:]]
    deputies = order[: min(order.index(index), DEPUTIES)]
    return list(dict.fromkeys([*_ancestors(own, index), *_ancestors(heads, own[0]), *deputies]))
