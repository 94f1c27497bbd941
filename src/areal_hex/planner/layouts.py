"""Every frame and kind of stage that the trainer accepts, with its costs, as one table."""

import itertools
from typing import Any

import numpy as np

from areal_hex.costs.hardware import GB
from areal_hex.costs.links import IN_NODE
from areal_hex.costs.steps import block_gpus
from areal_hex.planner.memory import Frame, StageMemory, stage_memory
from areal_hex.planner.reach import Reach
from areal_hex.planner.replicas import Kind
from areal_hex.planner.training import StageTimes, busiest_share, stage_times, tables_at
from areal_hex.planner.workload import SIZES, Workload

EXPERT_SIZES = (1, 2, 4, 8, 16, 32, 64)
PACK_TOKENS = {"cuda": (8192, 2048), "cpu": (2048,)}  # for each GPU of a context-parallel group


def _frames(work: Workload) -> list[Frame]:
    """One for each cp and ep, whose other fields are arrays."""
    pins, batch, pools = work.job.placement, work.job.batch, work.pools.values()
    most, found = max(pool.gpus for pool in pools), []
    for cp, ep in itertools.product(SIZES, [pins.ep] if pins.ep else EXPERT_SIZES):
        if pins.cp in (None, cp) and not work.shape.layout_problem([1], cp, ep, ep):
            counts = range(1, min(most // cp, batch.responses // batch.minibatches) + 1)
            packs = {max(work.context, cp * n) for pool in pools for n in PACK_TOKENS[pool.device]}
            grid = np.meshgrid([pins.dp] if pins.dp else counts, sorted(packs)[::-1], [0, 1])
            dp, pack_tokens, recompute = (axis.ravel() for axis in grid)
            found += [Frame(dp, cp, ep, pack_tokens, recompute)] if len(dp) else []
    return found


class Layouts:
    """Arrays run over frames and kinds; those of time also over one node or several."""

    def __init__(self, work: Workload) -> None:
        self.work, pins, names = work, work.job.placement, list(work.pools)
        self.kinds = [
            Kind(name, tp)
            for name, pool in work.pools.items()
            for tp in SIZES
            if tp <= pool.gpus_per_node and not work.shape.layout_problem([tp], 1, 1, 1)
        ]
        self.pool = np.array([names.index(kind.pool) for kind in self.kinds])
        self._node = np.array([work.pools[kind.pool].gpus_per_node for kind in self.kinds])
        self._firsts = np.unique(self.pool, return_index=True)[1]
        self._capacity = np.array([work.pools[k.pool].gpu.memory_gb * GB for k in self.kinds])
        parts = _frames(work)
        shape = (sum(len(part.dp) for part in parts), len(self.kinds))
        self._frames = np.zeros((shape[0], len(Frame._fields)), int)
        self.gpus, self.block = np.zeros(shape, int), np.ones(shape, int)
        """A stage that the trainer refuses has no GPUs."""
        self._times = np.ones((len(StageTimes._fields), *shape, 2))
        self._memory = np.ones((len(StageMemory._fields), *shape))
        start = 0
        for part in parts:
            self._fill(slice(start, start := start + len(part.dp)), part)

        most = max(16, work.shape.num_hidden_layers // 4)
        counts = np.array([len(pins.stages)] if pins.stages else range(1, most + 1))
        smallest = np.where(self.gpus > 0, self.gpus, work.cluster.gpus + 1).min(1)
        fits = smallest[:, None] * counts <= work.cluster.gpus
        frame, count = np.nonzero(fits & (counts <= work.shape.num_hidden_layers))
        count, layers = counts[count], work.shape.num_hidden_layers
        self.outlines = np.stack([frame, count], 1)
        """Each frame with each number of stages."""

        # Rough limits, which leave out memory, links between stages and the ends' extra work.
        spread = self.gpus > self._node
        times = StageTimes(*np.where(spread, self._times[..., 1], self._times[..., 0]))
        anywhere = self.gpus.argmax(1)[frame]  # filling is the same for all kinds that run
        filling = StageTimes(*(field[frame, anywhere] for field in times)).filling(count)[:, None]
        each = times.layer[frame] * filling + times.layer_update[frame]
        each[self.gpus[frame] == 0] = np.inf
        self.layers_per_gpu_second = self.by_pool(1 / (each * self.gpus.clip(1)[frame]))
        self.fewest_gpus = smallest[frame] * count
        self.fewest_seconds = each.min(1) * np.ceil(layers / count)

    def by_pool(self, by_kind: np.ndarray) -> np.ndarray:
        """The largest of each pool's kinds."""
        return np.maximum.reduceat(by_kind, self._firsts, axis=1)

    def _fill(self, rows: slice, frame: Frame) -> None:
        work, share = self.work, busiest_share(self.work, frame)
        self._frames[rows] = np.stack(np.broadcast_arrays(*frame), 1)
        for number, kind in enumerate(self.kinds):
            pool = work.pools[kind.pool]
            block = block_gpus(pool, kind.tp, frame.cp, frame.ep)
            if block > min(pool.gpus_per_node, SIZES[-1]):
                continue
            # What the trainer accepts repeats with every ep replicas.
            refused = np.array([
                bool(work.shape.layout_problem([kind.tp], frame.cp, frame.ep, frame.ep + rest))
                for rest in range(frame.ep)
            ])  # fmt: skip
            gpus = kind.tp * frame.cp * frame.dp
            room = pool.nodes * (pool.gpus_per_node // block * block)
            self.gpus[rows, number] = gpus * ~(refused[frame.dp % frame.ep] | (gpus > room))
            self.block[rows, number] = block
            for field, values in enumerate(stage_memory(work, pool, kind.tp, frame)):
                self._memory[field, rows, number] = values
            links = (IN_NODE, work.cluster.pool_gb_per_s(kind.pool, kind.pool))
            for spread, link in enumerate(links):
                for field, values in enumerate(stage_times(work, kind, frame, share, link)):
                    self._times[field, rows, number, spread] = values

    def frame(self, number: int) -> Frame:
        return Frame(*self._frames[number].tolist())

    def allowed(self, following: int) -> np.ndarray:
        """The kinds that the job's pins leave to the stage with so many after it."""
        pins = self.work.job.placement
        pool = pins.stages and pins.stages[-1 - following]
        tp = pins.tp[-1 - following] if isinstance(pins.tp, tuple) else pins.tp
        return np.array([pool in (None, k.pool) and tp in (None, k.tp) for k in self.kinds])

    def best_link(self, gpus: np.ndarray, reach: Reach, kind: Any = ...) -> np.ndarray:
        """To a neighbouring stage."""
        links = (reach.links * (reach.nodes > 0)).max(1)[self.pool[kind]].clip(1e-9)
        return np.where(gpus < self._node[kind], IN_NODE, links)

    def at_best(self, frames: np.ndarray, reach: Reach) -> tuple["Stages", np.ndarray]:
        """Every kind, on one node if it can be, and its GPUs if the reach has that many."""
        gpus, room = self.gpus[frames], reach.nodes[self.pool] * self._node - reach.kept[self.pool]
        stages = self.stages(frames[:, None], np.arange(len(self.kinds)), gpus > self._node)
        return stages, gpus * (gpus <= room)

    def stages(self, frame: Any, kind: Any, spread: Any) -> "Stages":
        cell = frame * len(self.kinds) + kind
        times = self._times.reshape(len(self._times), -1).take(2 * cell + spread, 1)
        memory = self._memory.reshape(len(self._memory), -1).take(cell, 1)
        return Stages(self.work, StageTimes(*times), StageMemory(*memory), self._capacity[kind])


class Stages:
    def __init__(self, work: Workload, times: StageTimes, memory: StageMemory, room: Any) -> None:
        self._work, self._times, self._memory, self._room = work, times, memory, room

    def layers(self, seconds: float, count: Any, following: Any, before: Any, after: Any) -> Any:
        """The most that each can hold, and finish a step in `seconds`."""
        tables = tables_at(self._work, count, following)
        fixed, each = self._times.linear(count, following, tables, before, after)
        fitting = self._memory.most_layers(self._room, tables, following)
        most = np.minimum(np.floor((seconds - fixed) / each), fitting)
        return most.clip(0, self._work.shape.num_hidden_layers - count + 1)
