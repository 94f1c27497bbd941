"""One rank's part of the policy, the critic and the reference model, and the training step."""

import functools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from areal_hex.spec.errors import RunError
from areal_hex.spec.model import ModelConfig
from areal_hex.spec.plan import Plan
from areal_hex.trainer.batch import Batch
from areal_hex.trainer.groups import host_group, make_groups
from areal_hex.trainer.model import Model
from areal_hex.trainer.network import Network
from areal_hex.trainer.objective import Objective
from areal_hex.trainer.packing import Sample
from areal_hex.trainer.passes import Passes
from areal_hex.trainer.tensors import load_start, whole_tensors
from areal_hex.wire.messages import Group, Trained

FP16_ADVICE = "; the model's values may not fit fp16, so `resume` with bf16 or fp32"
MOST_TROUBLED_STEPS = 3


class Learner:
    """Needs torch's default process group, with a rank for each of the plan's trainer devices.

    `start` holds the starting model. When `resuming`, only the reference model is read from it.
    """

    def __init__(
        self,
        plan: Plan,
        config: ModelConfig,
        start: Path | None,
        device: torch.device,
        seconds: float,
        resuming: bool = False,
    ) -> None:
        self.plan, self._job, algorithm = plan, plan.job, plan.job.algorithm
        self.groups = groups = make_groups(plan.trainer, seconds)
        self.everyone = host_group(seconds)

        def model(load: bool, is_critic: bool = False) -> Model:
            made = Model(config, plan, groups, device, is_critic)
            if start and load:
                load_start(made, start)
            return made

        self.policy = Network(model(not resuming), plan, self.everyone)
        self.critic, self._reference = None, model(True) if algorithm.needs_reference else None
        if algorithm.critic:
            self.critic = Network(model(not resuming, is_critic=True), plan, self.everyone)
        self.networks = [network for network in (self.policy, self.critic) if network]
        self.stage = groups.pp.rank()
        self.shapes = config.tensors(plan.trainer.layer_ranges[self.stage])
        self._objective = Objective(plan.job, device)
        self._passes = Passes(plan, self.policy.model, device, lambda: self.on_progress())
        # A stage's first rank sends and writes its tensors. The next few hold the other parts.
        self.place = groups.dp_cp.rank() * groups.tp.size() + groups.tp.rank()
        self.block = math.lcm(groups.tp.size(), groups.ep.size())
        self.leads_stage, self.gathers = self.place == 0, self.place < self.block
        self._batch: Batch | None = None
        self._counts: dict[str, float] = {}  # of the step under way
        self.on_progress: Callable[[], object] = lambda: None

    def stage_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return whole_tensors(self.policy.model, self.shapes)

    def prepare(self, groups: list[Group], version: int) -> float:
        """Works ahead on all the next step's groups so far, and returns the seconds that took."""
        began = time.monotonic()
        batch = self._advance(groups, version)
        dist.barrier(self.everyone)
        batch.seconds += (seconds := time.monotonic() - began)
        return seconds

    def drop_early_work(self) -> None:
        """For whoever borrows the gradient buffer. The next step then starts afresh."""
        self._batch = None

    def step(self, groups: list[Group], version: int) -> Trained:
        assert len(groups) == self._job.batch.prompts
        began, settings = time.monotonic(), self._job.optimizer
        batch, self._counts = self._advance(groups, version), defaultdict(float)
        share = settings.lr_share(version, self._job.steps)
        norm = self._train(self.policy, batch, settings.lr * share)
        measures = {"lr": settings.lr * share}
        if self.critic:
            measures["critic_grad_norm"] = self._train(
                self.critic, batch, settings.critic_lr * share
            )
        self._batch, sums, gaps = None, self._counts, self._objective.all_gaps(self.everyone)
        total, fresh = np.sum([gap.get(0, (0, 0)) for gap in gaps], 0).tolist()
        return Trained(
            loss=sums["loss"] / batch.divisor(batch.samples),
            grad_norm=norm,
            clip_fraction=sums["clipped"] / batch.tokens,
            logprob_gap=total / fresh if fresh else None,
            measures=measures | self._measures(batch, sums),
            seconds=batch.seconds + time.monotonic() - began,
            gaps=gaps,
            skipped_updates=round(sums["skipped"]),
        )

    def _measures(self, batch: Batch, sums: dict[str, float]) -> dict[str, float]:
        algorithm = self._job.algorithm
        in_use = {
            "entropy": algorithm.entropy,
            "kl": algorithm.kl,
            "capped_fraction": algorithm.importance_cap,
            "value_mean": algorithm.critic,
        }
        measures = {"entropy": batch.sampled_entropy()}
        measures |= {name: sums[name] / batch.tokens for name, used in in_use.items() if used}
        if self.critic:
            measures["value_loss"] = sums["value_loss"] / batch.divisor(batch.samples)
        if self.plan.precision == "fp16":
            measures |= {
                f"{n.model.prefix}loss_scale": n.progress.loss_scale for n in self.networks
            }
            measures["overflows"] = sums["overflows"]
        if batch.unusable:
            measures["unusable_responses"] = batch.unusable
        return measures

    def _advance(self, groups: list[Group], version: int) -> Batch:
        """Does all that can be done for `groups` before the weights first change."""
        objective, find = self._objective, functools.partial(self._passes.find, version=version)
        if self._batch is None:
            self._batch = Batch(self._job, version)
            self.policy.ddp.zero_grad_buffer()
            objective.sums.zero_()
            objective.gaps.zero_()
        new = self._batch.add(groups)
        if self._reference:
            find("reference", self._reference, new, objective.logprobs)
        if self.critic:
            find("values", self.critic.model, new, objective.values)
        forward, both_ways = self._batch.work()
        find("proximal", self.policy.model, forward, objective.proximal)
        self._accumulate(self.policy, both_ways, version)
        return self._batch

    def _accumulate(self, network: Network, samples: list[Sample], version: int) -> None:
        loss = functools.partial(self._objective.loss, scale=network.progress.loss_scale)
        self._passes.run(network.model, samples, loss, version, forward_only=False)

    def _take_gradient(self, network: Network, batch: Batch, samples: list[Sample]) -> None:
        network.ddp.zero_grad_buffer()
        self._accumulate(network, list(filter(batch.matters, samples)), batch.version)

    def _update(self, network: Network, batch: Batch, samples: list[Sample], lr: float) -> float:
        """Returns the norm of the gradient. Where that is not finite, nothing has changed."""
        before, sums = replace(network.progress), self._objective.take_sums(self.everyone)
        if not all(map(math.isfinite, sums.values())):
            return math.nan
        while not math.isfinite(norm := network.update(batch.divisor(samples), lr)):
            if not network.lower_scale():
                network.progress = before  # the scale was not at fault
                return norm
            self._counts["overflows"] += 1
            gaps = self._objective.gaps.clone()
            self._take_gradient(network, batch, samples)
            self._objective.sums.zero_()  # a token counts once
            self._objective.gaps = gaps
        for name, value in sums.items():
            self._counts[name] += value
        return norm

    def _train(self, network: Network, batch: Batch, lr: float) -> float:
        """An update for each minibatch. Returns the mean norm of those that were not skipped."""
        norms = []
        for number, samples in enumerate(batch.minibatches()):
            if number or network is self.critic:  # the policy's first is there already
                self._take_gradient(network, batch, samples)
            norms.append(self._update(network, batch, samples, lr))
        taken = list(filter(math.isfinite, norms))
        self._counts["skipped"] += (skipped := len(norms) - len(taken))
        network.progress.troubled_steps = network.progress.troubled_steps + 1 if skipped else 0
        self._require_sound(network, batch.version + 1)
        return statistics.fmean(taken or [0])

    def _require_sound(self, network: Network, step: int) -> None:
        """Before any generator or checkpoint gets this step's weights."""
        whose = "critic" if network is self.critic else "policy"
        advice = FP16_ADVICE * (self.plan.precision == "fp16")
        if (steps := network.progress.troubled_steps) >= MOST_TROUBLED_STEPS:
            raise RunError(
                f"the {whose}'s loss or gradient was not finite in {steps} steps in a row, "
                f"up to step {step}{advice}"
            )
        dist.all_reduce(broken := torch.tensor(int(not network.is_finite())), group=self.everyone)
        if broken:
            raise RunError(
                f"the {whose}'s weights or moments overflowed in step {step}; check the job's "
                f"`optimizer`{advice}"
            )
