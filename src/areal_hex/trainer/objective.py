"""What the last stage makes of a pack's hidden states: log-probabilities, values and losses."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from areal_hex.spec.job import Job
from areal_hex.trainer.head import Scores, score_tokens
from areal_hex.trainer.loss import policy_terms, value_loss
from areal_hex.trainer.model import Model
from areal_hex.trainer.packing import Pack
from areal_hex.wire.messages import Gaps

SUMS = ("loss", "clipped", "kl", "entropy", "capped_fraction", "value_loss", "value_mean")
AGES = 8  # the last stands for all older ones
MOST_GAP = 100


class Objective:
    """It keeps this rank's part of `SUMS`, and `gaps`: a sum and a count by group and age."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self._algorithm, self._temperature = job.algorithm, job.generation.temperature
        self.sums = torch.zeros(len(SUMS), dtype=torch.float64, device=device)
        self.gaps = self.sums.new_zeros(job.batch.prompts, AGES, 2)

    def take_sums(self, everyone: dist.ProcessGroup) -> dict[str, float]:
        """All ranks' totals since the call before."""
        dist.all_reduce(sums := self.sums.to("cpu", copy=True), group=everyone)
        self.sums.zero_()
        return dict(zip(SUMS, sums.tolist(), strict=True))

    def all_gaps(self, everyone: dist.ProcessGroup) -> list[Gaps]:
        dist.all_reduce(gaps := self.gaps.cpu(), group=everyone)
        return [
            {age: (total, round(tokens)) for age, (total, tokens) in enumerate(group) if tokens}
            for group in gaps.tolist()
        ]

    def logprobs(self, model: Model, pack: Pack, hidden: Tensor) -> Tensor:
        return self._scores(model, pack, hidden).logprobs

    def proximal(self, model: Model, pack: Pack, hidden: Tensor) -> Tensor:
        self._note_gaps(model, pack, logprobs := self.logprobs(model, pack, hidden))
        return logprobs

    def values(self, model: Model, pack: Pack, hidden: Tensor) -> Any:
        return hidden.float() @ model.head[0].float()

    def loss(self, model: Model, pack: Pack, hidden: Tensor, scale: float) -> Tensor:
        """A number whose gradient is that of the pack's summed loss, times `scale`."""
        if not model.is_critic:
            return (hidden * self._policy_gradient(model, pack, hidden, scale)).sum()
        losses = value_loss(self._algorithm, pack, self.values(model, pack, hidden))
        self._note(model, value_loss=losses.detach(), value_mean=pack.values)
        return losses.sum() * scale

    def _policy_gradient(self, model: Model, pack: Pack, hidden: Tensor, scale: float) -> Tensor:
        algorithm, log_ratios = self._algorithm, self._sequence_log_ratios(model, pack, hidden)

        def slope(logprobs: Tensor, part: slice) -> Tensor:
            with torch.enable_grad():
                leaf = logprobs.clone().requires_grad_()
                losses = policy_terms(algorithm, pack, part, leaf, log_ratios)["loss"]
                return torch.autograd.grad(losses.sum() * scale, leaf)[0]

        by_entropy = -algorithm.entropy * scale * pack.weight if algorithm.entropy else None
        scores = self._scores(model, pack, hidden, slope, by_entropy)
        terms = policy_terms(algorithm, pack, slice(None), scores.logprobs, log_ratios)
        if algorithm.entropy:
            terms["entropy"] = scores.entropies
            terms["loss"] -= algorithm.entropy * pack.weight * scores.entropies
        self._note(model, **terms)
        if pack.proximal is None:
            self._note_gaps(model, pack, scores.logprobs)
        return scores.hidden_grad

    def _sequence_log_ratios(self, model: Model, pack: Pack, hidden: Tensor) -> Tensor | None:
        """A chunk's gradient needs whole responses' ratios, so the head first runs forward alone.

        On the proximal weights every ratio is 1, and there is nothing to find.
        """
        if self._algorithm.ratio == "token" or pack.proximal is None:
            return None
        moved = self.logprobs(model, pack, hidden) - pack.proximal
        sums = moved.new_zeros(len(pack.lengths)).index_add_(0, pack.owners, moved)
        if (cp := model.pg_collection.cp).size() > 1:
            dist.all_reduce(sums, group=cp)
        return (sums / pack.lengths)[pack.owners]

    def _scores(self, model: Model, pack: Pack, hidden: Tensor, *slopes: Any) -> Scores:
        tp = model.pg_collection.tp
        return score_tokens(hidden, model.head, pack.targets, self._temperature, tp, *slopes)

    def _note(self, model: Model, **terms: Tensor) -> None:
        if model.pg_collection.tp.rank() == 0:
            for name, term in terms.items():
                self.sums[SUMS.index(name)] += term.double().sum()

    def _note_gaps(self, model: Model, pack: Pack, proximal: Tensor) -> None:
        if model.pg_collection.tp.rank() == 0:
            gap = (proximal - pack.behaviour).abs().nan_to_num(MOST_GAP).clamp(max=MOST_GAP)
            cells = pack.group, pack.ages.clamp(max=AGES - 1)
            terms = torch.stack([gap, torch.ones_like(gap)], 1).double()
            self.gaps.index_put_(cells, terms, accumulate=True)
