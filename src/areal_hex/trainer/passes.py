"""Samples go through a model, in packs: forward only, or both ways."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from areal_hex.costs.packs import deal
from areal_hex.spec.plan import Plan
from areal_hex.trainer.model import Model
from areal_hex.trainer.packing import Pack, Sample, Slicing, make_pack
from areal_hex.trainer.pipeline import StageLink

# On the last stage, it gets a pack, on the device, and the hidden states that predict its targets.
Finish = Callable[[Model, Pack, Tensor], Tensor]


class Passes:
    """All ranks make the same calls, and each works on its share. All models have one layout."""

    def __init__(
        self, plan: Plan, model: Model, device: torch.device, on_pack: Callable[[], object]
    ) -> None:
        self._plan, self._device, self._on_pack = plan, device, on_pack
        self._groups, self._link = model.pg_collection, StageLink(model, plan.trainer, device)

    @torch.no_grad()
    def find(
        self,
        field: Literal["proximal", "reference", "values"],
        model: Model,
        samples: list[Sample],
        measure: Finish,
        version: int,
    ) -> None:
        """Fills in the samples' `field`, with a number for each token.

        Every rank of the last stage gets them all, so samples can be dealt anew to train. Other
        stages, which never use them, get zeros.
        """
        if not samples:
            return
        first = samples[0].start
        size = samples[-1].start + samples[-1].response.sampled - first
        found = torch.zeros(size, device=self._device if model.post_process else "cpu")

        def finish(model: Model, pack: Pack, hidden: Tensor) -> Tensor:
            found[pack.places - first] = measure(model, pack, hidden)
            return hidden.new_zeros(())

        self.run(model, samples, finish, version, forward_only=True)
        if model.post_process:
            dist.all_reduce(found, group=self._groups.dp_cp)
        values = found.cpu().numpy()
        for sample in samples:
            setattr(sample, field, values[sample.start - first :][: sample.response.sampled])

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

    def run(
        self, model: Model, samples: list[Sample], finish: Finish, version: int, forward_only: bool
    ) -> None:
        """Unless `forward_only`, adds the gradient of what `finish` returns to the model's."""
        if not (packs := self._pack(samples, version)):
            return

        def forward(remaining: Iterator[Pack], _: Model) -> Any:
            pack = next(remaining).to(self._device)
            self._on_pack()
            # To Megatron: the loss, a count of tokens that it need not keep, and nothing to log.
            return model(pack), lambda hidden: (
                finish(model, pack, hidden[:, 0].index_select(0, pack.predictors)),
                0,
                None,
            )

        self._link.expect([len(pack.tokens) for pack in packs])
        get_forward_backward_func(self._groups.pp.size())(
            forward_step_func=forward,
            data_iterator=iter(packs),
            model=[model],
            num_microbatches=len(packs),
            seq_length=1,  # the link knows the real shapes
            micro_batch_size=1,
            forward_only=forward_only,
            p2p_communicator=self._link,
            pg_collection=self._groups,
        )
