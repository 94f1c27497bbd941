"""What passes between pipeline stages, whose tensor-parallel sizes may differ."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from torch import Tensor

from areal_hex.spec.plan import Trainer
from areal_hex.trainer.groups import tensor_groups
from areal_hex.trainer.model import Model

Transfers = list[tuple[Tensor, int]]


def _exchange(outgoing: Transfers, incoming: Transfers) -> None:
    """In one batch, since NCCL would block two ranks that both send first."""
    operations = [dist.P2POp(dist.isend, tensor, rank) for tensor, rank in outgoing]
    operations += [dist.P2POp(dist.irecv, tensor, rank) for tensor, rank in incoming]
    for work in dist.batch_isend_irecv(operations) if operations else ():
        work.wait()


class StageLink(P2PCommunicator):
    """Carries activations and their gradients for Megatron's schedule.

    At a stage's ends all ranks of a tensor-parallel group hold the same values, so rank `i` listens
    to rank `i` of its neighbour, counted round where that has fewer.
    """

    def __init__(self, model: Model, trainer: Trainer, device: torch.device) -> None:
        super().__init__(model.pg_collection.pp, model.config)
        grids, stage = tensor_groups(trainer), self.pp_group.rank()
        ((row, self._place),) = np.argwhere(grids[stage] == dist.get_rank())
        pipeline: list[list[int]] = [[], *(grid[row].tolist() for grid in grids), []]
        self._before, self._here, self._after = pipeline[stage : stage + 3]
        self._device = device

    def expect(self, lengths: list[int]) -> None:
        """Every stage knows the coming micro-batches, so no shapes need to be sent."""
        self._forward_lengths, self._backward_lengths = iter(lengths), iter(lengths)

    def _communicate(
        self,
        *,
        tensor_send_next: Tensor | None,
        tensor_send_prev: Tensor | None,
        recv_prev: bool,
        recv_next: bool,
        **_: Any,
    ) -> Any:
        outgoing: Transfers = []
        incoming: Transfers = []
        for tensor, ranks in ((tensor_send_prev, self._before), (tensor_send_next, self._after)):
            if tensor is not None:
                values = tensor.detach().contiguous()
                outgoing += [(values, rank) for rank in ranks[self._place :: len(self._here)]]

        def receive(length: int, ranks: list[int]) -> Tensor:
            shape, dtype = (length, 1, self.config.hidden_size), self.config.pipeline_dtype
            tensor = torch.empty(shape, dtype=dtype, device=self._device, requires_grad=True)
            incoming.append((tensor.detach(), ranks[self._place % len(ranks)]))
            return tensor

        activations = receive(next(self._forward_lengths), self._before) if recv_prev else None
        gradient = receive(next(self._backward_lengths), self._after) if recv_next else None
        _exchange(outgoing, incoming)
        return activations, gradient, None


class TiedTable:
    """The first and the last stage each train a copy of a tied embedding.

    Once gradients are summed over replicas, a rank holds one run of the table's values. It adds
    the matching pieces from the ranks that hold those values at the pipeline's other end.
    """

    def __init__(self, model: Model, shards: dict[Any, slice], everyone: Any) -> None:
        """`shards` are this rank's runs of its flattened parameters."""
        self._pieces: Transfers = []
        table: Any = None
        if model.share_embeddings_and_output_weights and model.pre_process != model.post_process:
            table = model.embedding if model.pre_process else model.head
        start = stop = offset = 0
        if table in shards:
            offset = model.pg_collection.tp.rank() * table.numel()
            start, stop = offset + shards[table].start, offset + shards[table].stop
        runs = [torch.empty(2, dtype=torch.long) for _ in range(everyone.size())]
        dist.all_gather(runs, torch.tensor([start, stop]), everyone)
        for rank, run in enumerate(runs):
            first, last = run.clamp(start, stop).tolist()
            if first < last and rank != dist.get_rank():
                self._pieces.append(
                    (table.main_grad.view(-1)[first - offset : last - offset], rank)
                )

    def sum_gradients(self) -> None:
        theirs = [(torch.empty_like(piece), rank) for piece, rank in self._pieces]
        _exchange(self._pieces, theirs)
        for (piece, _), (other, _) in zip(self._pieces, theirs, strict=True):
            piece.add_(other)
