"""A model that learns, with its gradients and its optimiser: the policy, or the critic."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from areal_hex.spec.plan import Plan
from areal_hex.trainer.model import Model
from areal_hex.trainer.pipeline import TiedTable

# The loss is a sum over tokens, so these are far below the scales that a mean would need.
FIRST_SCALE, LEAST_SCALE, MOST_SCALE = 2.0**10, 2.0**-10, 2.0**24
UPDATES_TO_DOUBLE = 100


@dataclass
class Progress:
    """What a checkpoint holds beside tensors. Only in fp16 is the loss scale other than 1."""

    loss_scale: float
    updates: int = 0
    since_overflow: int = 0
    scaled: bool = False
    troubled_steps: int = 0  # in a row, each with a skipped update


class Network:
    def __init__(self, model: Model, plan: Plan, everyone: dist.ProcessGroup) -> None:
        self.model, self._settings = model, (settings := plan.job.optimizer)
        self._scales = plan.precision == "fp16"
        self.progress = Progress(FIRST_SCALE if self._scales else 1, scaled=self._scales)
        self.ddp = DistributedDataParallel(
            model.config,
            DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True),
            model,
            pg_collection=model.pg_collection,
        )
        # Megatron keeps master weights for any 16-bit model. Its `fp16` would add a loss scaler.
        config = OptimizerConfig(
            lr=settings.lr,
            adam_beta1=settings.betas[0],
            adam_beta2=settings.betas[1],
            adam_eps=settings.eps,
            weight_decay=settings.weight_decay,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
        )
        # This holds a collective of all ranks, which NCCL needs before the stages talk in pairs.
        self.optimizer = get_megatron_optimizer(
            config, [self.ddp], use_gloo_process_groups=False, pg_collection=model.pg_collection
        )
        self.shards: dict[Any, slice] = {}  # this rank's run of each flattened parameter's state
        for distributed in self.optimizer.chained_optimizers:  # experts have their own
            for group in distributed.optimizer.param_groups:
                # Megatron leaves it to its scheduler to spare norms and biases the weight decay.
                group["weight_decay"] = settings.weight_decay * group["wd_mult"]
                if isinstance(distributed.optimizer, torch.optim.AdamW):  # no Transformer Engine
                    group["fused"] = True
            for parameter in distributed.model_param_group_index_map:
                ours = distributed._get_model_param_range_map(parameter)["param"]
                self.shards[parameter] = slice(ours.start, ours.end)
        self._tied = TiedTable(model, self.shards, everyone)

    def restore(self, saved: Progress) -> None:
        """A loss scale from another precision means nothing in this one."""
        if (saved.scaled or saved.loss_scale != 1) == self._scales:
            self.progress = replace(saved, scaled=self._scales)
        self.progress.updates = saved.updates

    def update(self, divisor: int, lr: float) -> float:
        """Megatron's optimiser step, with one pass over the gradient to average and clip it.

        Returns the gradient's norm, the same on all ranks. If that is not finite, nothing changes.
        """
        progress = self.progress
        finalize_model_grads([self.ddp], pg_collection=self.model.pg_collection)
        self._tied.sum_gradients()
        self.optimizer.prepare_grads()  # Adam gets views of the buffer
        factor = 1 / (divisor * progress.loss_scale)
        if not math.isfinite(norm := float(self.optimizer.get_grad_norm()) * factor):
            return norm
        factor *= min(self._settings.grad_clip / (norm + 1e-6), 1)
        self.ddp.scale_gradients(torch.tensor(factor))
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step_with_ready_grads()
        progress.updates += 1
        progress.since_overflow += 1
        if self._scales and progress.since_overflow % UPDATES_TO_DOUBLE == 0:
            progress.loss_scale = min(2 * progress.loss_scale, MOST_SCALE)
        return norm

    def is_finite(self) -> bool:
        """Of this rank's weights, as the model holds them, and of Adam's larger moment."""
        tensors = [weight.data for weight in self.model.parameters()]
        for distributed in self.optimizer.chained_optimizers:
            tensors += [slot["exp_avg_sq"] for slot in distributed.optimizer.state.values()]
        ends = [end for tensor in tensors if tensor.numel() for end in tensor.aminmax()]
        return bool(torch.stack([end.float() for end in ends]).isfinite().all())

    def lower_scale(self) -> bool:
        """After an overflow. False if there is no lower scale to try."""
        self.progress.loss_scale /= 4  # each try costs a whole minibatch
        self.progress.since_overflow = 0
        return self._scales and self.progress.loss_scale >= LEAST_SCALE
