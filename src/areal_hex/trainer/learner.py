"""One rank's model and optimiser, and the training step."""

import math
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from areal_hex.spec.errors import RunError
from areal_hex.spec.model import ModelConfig
from areal_hex.spec.plan import Plan
from areal_hex.trainer.batch import Batch
from areal_hex.trainer.groups import make_groups
from areal_hex.trainer.model import Policy
from areal_hex.trainer.passes import Passes
from areal_hex.trainer.pipeline import TiedTable
from areal_hex.trainer.tensors import load_tensors, whole_tensors
from areal_hex.weights.flat import DTYPES
from areal_hex.wire.messages import Group, Trained


class Learner:
    """Needs torch's default process group, with a rank for each of the plan's trainer devices."""

    def __init__(
        self,
        plan: Plan,
        config: ModelConfig,
        weights: Path | None,
        device: torch.device,
        seconds: float,
    ) -> None:
        self.plan, self._job = plan, plan.job
        self.groups = groups = make_groups(plan.trainer, seconds)
        self.everyone = dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds))
        self.model = Policy(config, plan, groups, device)
        if weights:
            load_tensors(self.model, weights)
        self.stage = groups.pp.rank()
        self.shapes = config.tensors(plan.trainer.layer_ranges[self.stage])
        self.ddp = DistributedDataParallel(
            self.model.config,
            DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True),
            self.model,
            pg_collection=groups,
        )
        # This holds a collective of all ranks, which NCCL needs before the stages talk in pairs.
        self.optimizer = get_megatron_optimizer(
            self._optimizer_config(),
            [self.ddp],
            use_gloo_process_groups=False,
            pg_collection=groups,
        )
        self.shards: dict[Any, slice] = {}  # this rank's run of each flattened parameter's state
        for distributed in self.optimizer.chained_optimizers:  # experts have their own
            for group in distributed.optimizer.param_groups:
                # Megatron leaves it to its scheduler to spare norms and biases the weight decay.
                group["weight_decay"] = self._job.optimizer.weight_decay * group["wd_mult"]
                if isinstance(distributed.optimizer, torch.optim.AdamW):  # no Transformer Engine
                    group["fused"] = True
            for parameter in distributed.model_param_group_index_map:
                ours = distributed._get_model_param_range_map(parameter)["param"]
                self.shards[parameter] = slice(ours.start, ours.end)
        self._passes = Passes(plan, self.ddp, device, lambda: self.on_progress())
        self._tied = TiedTable(self.model, self.shards, self.everyone)
        # A stage's first rank sends and writes its tensors. The next few hold the other parts.
        self.place = groups.dp_cp.rank() * groups.tp.size() + groups.tp.rank()
        self.block = math.lcm(groups.tp.size(), groups.ep.size())
        self.leads_stage, self.gathers = self.place == 0, self.place < self.block
        self._batch: Batch | None = None
        self.updates = 0
        self.on_progress: Callable[[], object] = lambda: None

    def _optimizer_config(self) -> OptimizerConfig:
        settings = self._job.optimizer
        return OptimizerConfig(
            lr=settings.lr,
            adam_beta1=settings.betas[0],
            adam_beta2=settings.betas[1],
            adam_eps=settings.eps,
            weight_decay=settings.weight_decay,
            bf16=self.plan.precision == "bf16",
            params_dtype=DTYPES[self.plan.precision],
            use_distributed_optimizer=True,
        )

    def stage_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return whole_tensors(self.model, self.shapes)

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
        began = time.monotonic()
        batch, norms = self._advance(groups, version), []
        for number, samples in enumerate(batch.minibatches()):
            if number:
                self.ddp.zero_grad_buffer()
                self._passes.accumulate([s for s in samples if s.advantage], version)
            norms.append(self._update(sum(sample.response.length for sample in samples)))
            if not math.isfinite(norms[-1]):
                raise RunError(f"the gradient of step {version + 1} is not finite")
        self._batch, sums = None, self._passes.sums.cpu()
        dist.all_reduce(sums, group=self.everyone)
        loss, clipped, fresh, gap = sums.tolist()
        return Trained(
            loss=loss / batch.tokens,
            grad_norm=sum(norms) / len(norms),
            clip_fraction=clipped / batch.tokens,
            logprob_gap=gap / fresh if fresh else None,
            seconds=batch.seconds + time.monotonic() - began,
            gap_tokens=round(fresh),
        )

    def _advance(self, groups: list[Group], version: int) -> Batch:
        """Does all that can be done for `groups` before the weights first change."""
        if self._batch is None:
            self._batch = Batch(self._job, version)
            self.ddp.zero_grad_buffer()
            self._passes.sums.zero_()
        forward, both_ways = self._batch.take(groups)
        self._passes.find_proximal(forward, version)
        self._passes.accumulate(both_ways, version)
        return self._batch

    def _update(self, tokens: int) -> float:
        """Megatron's optimiser step, with one pass over the gradient to average and clip it."""
        finalize_model_grads([self.ddp], pg_collection=self.groups)
        self._tied.sum_gradients()
        self.optimizer.prepare_grads()  # Adam gets views of the buffer
        norm = float(self.optimizer.get_grad_norm()) / tokens
        self.ddp.scale_gradients(min(self._job.optimizer.grad_clip / (norm + 1e-6), 1) / tokens)
        self.optimizer.step_with_ready_grads()
        self.updates += 1
        return norm
