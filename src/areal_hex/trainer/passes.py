"""Samples go through the model: forward for proximal log-probabilities, or both ways."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from areal_hex.costs.packs import deal
from areal_hex.spec.plan import Plan
from areal_hex.trainer.head import response_logprobs
from areal_hex.trainer.loss import decoupled_ppo
from areal_hex.trainer.packing import Pack, Sample, Slicing, make_pack
from areal_hex.trainer.pipeline import StageLink


class Passes:
    """All ranks make the same calls, and each works on its share.

    `sums` are this rank's part of the loss, the clipped tokens, the fresh tokens and their gaps.
    """

    def __init__(
        self,
        plan: Plan,
        ddp: DistributedDataParallel,
        device: torch.device,
        on_pack: Callable[[], object],
    ) -> None:
        self._plan, self._ddp, self._device, self._on_pack = plan, ddp, device, on_pack
        self._model, self._groups = ddp.module, ddp.module.pg_collection
        self._link = StageLink(self._model, plan.trainer, device)
        self.sums = torch.zeros(4, dtype=torch.float64, device=device)

    @torch.no_grad()
    def find_proximal(self, samples: list[Sample], version: int) -> None:
        """Every rank of the last stage gets all values, so samples can be dealt anew to train."""
        if not samples:
            return
        first = samples[0].start
        size = samples[-1].start + samples[-1].response.length - first
        found = torch.zeros(size * self._model.post_process, device=self._device)

        def finish(pack: Pack, hidden: Tensor) -> Tensor:
            found[pack.places - first] = logprobs = self._logprobs(pack, hidden)[0]
            self._note_gaps(pack, logprobs)
            return hidden.new_zeros(())

        self._run(samples, version, finish, forward_only=True)
        if self._model.post_process:
            dist.all_reduce(found, group=self._groups.dp_cp)
            values = found.cpu().numpy()
            for sample in samples:
                sample.proximal = values[sample.start - first :][: sample.response.length]

    def accumulate(self, samples: list[Sample], version: int) -> None:
        """Adds to the gradient of the summed loss. Without proximal values, these are the ones."""
        self._run(samples, version, self._loss, forward_only=False)

    def _pack(self, samples: list[Sample], version: int) -> list[Pack]:
        trainer, dp, cp = self._plan.trainer, self._groups.dp, self._groups.cp
        prompts, lengths = [s.prompt for s in samples], [s.response.length for s in samples]
        prompt_lengths = [len(prompt) // 4 for prompt in prompts]
        shares = deal(
            self._plan.shape, prompts, prompt_lengths, lengths, dp.size(), trainer.pack_tokens
        )
        ours = shares[dp.rank()]
        if trainer.ep > 1:  # replicas serve each other's tokens, so all run equally many packs
            ours += [[]] * (max(map(len, shares)) - len(ours))
        # The tensor-parallel ranks of every stage split the tokens once more.
        slicing = Slicing(cp.rank(), cp.size(), math.lcm(*(stage.tp for stage in trainer.stages)))
        return [make_pack([samples[index] for index in pack], version, slicing) for pack in ours]

    def _run(
        self,
        samples: list[Sample],
        version: int,
        finish: Callable[[Pack, Tensor], Tensor],
        forward_only: bool,
    ) -> None:
        """`finish` gets a pack, on the device, and the hidden states that predict its targets."""
        if not (packs := self._pack(samples, version)):
            return

        def forward(remaining: Iterator[Pack], model: Any) -> Any:
            pack = next(remaining).to(self._device)
            self._on_pack()
            # To Megatron: the loss, a count of tokens that it need not keep, and nothing to log.
            return model(pack), lambda hidden: (
                finish(pack, hidden[:, 0].index_select(0, pack.predictors)),
                0,
                None,
            )

        self._link.expect([len(pack.tokens) for pack in packs])
        get_forward_backward_func(self._groups.pp.size())(
            forward_step_func=forward,
            data_iterator=iter(packs),
            model=[self._ddp],
            num_microbatches=len(packs),
            seq_length=1,  # the link knows the real shapes
            micro_batch_size=1,
            forward_only=forward_only,
            p2p_communicator=self._link,
            pg_collection=self._groups,
        )

    def _logprobs(
        self, pack: Pack, hidden: Tensor, loss_slope: Any = None
    ) -> tuple[Tensor, Tensor]:
        temperature, head = self._plan.job.generation.temperature, self._model.head
        return response_logprobs(
            hidden, head, pack.targets, temperature, self._groups.tp, loss_slope
        )

    def _note(self, place: int, *terms: Tensor) -> None:
        if self._groups.tp.rank() == 0:
            self.sums[place : place + len(terms)] += torch.stack(terms).double().sum(1)

    def _note_gaps(self, pack: Pack, proximal: Tensor) -> None:
        self._note(2, pack.fresh, (proximal - pack.behaviour).abs() * pack.fresh)

    def _loss(self, pack: Pack, hidden: Tensor) -> Tensor:
        def objective(logprobs: Tensor, part: slice) -> tuple[Tensor, Tensor]:
            proximal = logprobs.detach() if pack.proximal is None else pack.proximal[part]
            behaviour, advantage = pack.behaviour[part], pack.advantage[part]
            clip = self._plan.job.algorithm.clip
            return decoupled_ppo(logprobs, proximal, behaviour, advantage, clip)

        def slope(logprobs: Tensor, part: slice) -> Tensor:
            with torch.enable_grad():
                leaf = logprobs.clone().requires_grad_()
                return torch.autograd.grad(objective(leaf, part)[0].sum(), leaf)[0]

        logprobs, hidden_grad = self._logprobs(pack, hidden, slope)
        self._note(0, *objective(logprobs, slice(None)))
        if pack.proximal is None:
            self._note_gaps(pack, logprobs)
        return (hidden * hidden_grad).sum()  # its gradient is `hidden_grad`
