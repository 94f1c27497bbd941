"""Megatron's process groups, built here because its own grid has one tensor-parallel size."""

import functools
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import numpy as np
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection

from areal_hex.spec.plan import Trainer


def tensor_groups(trainer: Trainer) -> list[np.ndarray]:
    """For each stage, its ranks with a row for each tensor-parallel group.

    Equal rows of all stages form a pipeline: they work on the same tokens.
    """
    grids, first = [], 0
    for stage in trainer.stages:
        grids.append(np.arange(first, first := first + len(stage.devices)).reshape(-1, stage.tp))
    return grids


def host_group(seconds: float) -> Any:
    """All ranks, for tensors in host memory."""
    return dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds))


def make_groups(trainer: Trainer, seconds: float) -> ProcessGroupCollection:
    """Megatron's global groups stay unset, so a use of one fails instead of being wrong."""
    grids, cp, ep = tensor_groups(trainer), trainer.cp, trainer.ep

    @functools.cache  # a communicator costs device memory, so groups of the same ranks share one
    def group_of(*ranks: int) -> Any:
        return dist.new_group(list(ranks), timedelta(seconds=seconds))

    def ours(rows: Iterable[np.ndarray]) -> Any:
        """Every rank has to create every group, in the same order."""
        made = [(row, group_of(*row.tolist())) for row in rows]
        return next(group for row, group in made if dist.get_rank() in row)

    def in_stage(rows_of: Callable[[np.ndarray], np.ndarray]) -> Any:
        return ours(row for grid in grids for row in rows_of(grid))

    widest = np.arange(max(stage.tp for stage in trainer.stages))
    lanes = np.stack([grid.take(widest, 1, mode="wrap").ravel() for grid in grids], 1)
    groups = ProcessGroupCollection(
        tp=in_stage(lambda grid: grid),
        cp=in_stage(lambda grid: grid.T.reshape(-1, cp)),
        dp=in_stage(lambda grid: grid.reshape(len(grid) // cp, -1).T),
        dp_cp=in_stage(lambda grid: grid.T),
        ep=(experts := in_stage(lambda grid: grid.reshape(-1, ep))),
        tp_ep=experts,
        expt_tp=in_stage(lambda grid: grid.reshape(-1, 1)),
        expt_dp=in_stage(lambda grid: grid.reshape(-1, ep).T),
        # Only tells a rank its stage. Nothing may be sent over it: lanes can share a rank.
        pp=ours(lanes),
        intra_dist_opt=dist.group.WORLD,  # over which the gradient's norm is summed
        **dict.fromkeys(("embd", "pos_embd", "mp", "tp_ep_pp", "tp_cp", "tp_dp_cp")),
    )
    # What Megatron looks up globally, whatever groups it is given.
    parallel_state.set_pipeline_model_parallel_rank(groups.pp.rank())
    parallel_state.destroy_global_memory_buffer()
    parallel_state._set_global_memory_buffer()
    tensor_parallel.model_parallel_cuda_manual_seed(  # we draw no random numbers
        0, tp_rank=0, ep_rank=0, etp_rank=0, force_reset_rng=True
    )
    return groups
