"""Run by test_resume.py, once a rank: train on fixed batches, from one checkpoint to the next."""

import dataclasses
import math
import shutil
from pathlib import Path

import numpy as np
import parity_ranks
import pytest
import torch
import torch.distributed as dist
from parity_ranks import SECONDS

import areal_hex.trainer.network
import areal_hex.trainer.storage
from areal_hex.spec.errors import RunError
from areal_hex.spec.model import load_config
from areal_hex.trainer.learner import Learner
from areal_hex.trainer.storage import Checkpoints, damage_in, load_checkpoint
from areal_hex.wire.messages import Group, Response

areal_hex.trainer.network.UPDATES_TO_DOUBLE = 3
areal_hex.trainer.storage.FILE_BYTES = 10**6


def batch(version):
    """Group n has n + 1 stale tokens in each response, and then 5 fresh ones."""
    random = np.random.default_rng(version)

    def tokens(count):
        return random.integers(96, size=count, dtype=np.int32).tobytes()

    def response(stale):
        logprobs = random.normal(-4.6, 0.2, stale + 5).astype(np.float32).tobytes()
        return Response(tokens(stale + 5), logprobs, [(version + 6, stale), (version, 5)], False)

    return [
        Group(tokens(4), [response(n + 1), response(n + 1)], random.random(2).tolist())
        for n in range(4)
    ]


def state(network):
    optimizers = [chained.optimizer for chained in network.optimizer.chained_optimizers]
    moments = [t for adam in optimizers for slot in adam.state.values() for t in slot.values()]
    tensors = [*network.model.parameters(), *moments]
    return [t.tolist() for t in tensors], dataclasses.replace(network.progress, troubled_steps=0)


def check_guards(learner, version):
    """Only one rank goes wrong, and all must agree."""
    policy, last = learner.policy, dist.get_rank() == dist.get_world_size() - 1
    groups = batch(version)
    groups[1].rewards[0] = math.nan
    for response, bad in zip(groups[2].responses, (math.nan, -math.inf), strict=True):
        response.logprobs = np.float32(bad).tobytes() + response.logprobs[4:]
    trained = learner.step(groups, version)
    assert (trained.skipped_updates, trained.measures["unusable_responses"]) == (0, 4)
    assert all(map(math.isfinite, [trained.loss, *trained.measures.values()]))
    assert [gap[0][1] for gap in trained.gaps] == [10] * 4
    assert [sum(tokens for _, tokens in gap.values()) for gap in trained.gaps] == [12, 14, 16, 18]
    assert trained.gaps[2][0][0] > 3 * trained.gaps[3][0][0]

    def bad_loss():
        learner._objective.sums[0] += math.inf if last else 0

    def bad_gradient():
        for parameter in policy.model.parameters() if last else ():
            parameter.main_grad.fill_(math.nan)

    for fault in (bad_loss, bad_gradient):
        before, learner.on_progress = state(policy), fault
        trained = learner.step(batch(version), version)
        assert trained.skipped_updates >= 2 and math.isfinite(trained.loss + trained.grad_norm)
        assert state(policy) == before
    learner.on_progress = lambda: None
    assert learner.step(batch(version), version).skipped_updates == 0
    assert policy.progress.troubled_steps == 0

    for group in policy.optimizer.param_groups if last else ():
        group["weight_decay"] = 1e44
    with pytest.raises(RunError, match="policy's weights or moments overflowed"):
        learner.step(batch(version), version)


def check_damage(copy, checkpoint):
    def found():
        return [damage for rank in (0, 1) if (damage := damage_in(copy, ["", "critic_"], rank, 2))]

    file = max(shutil.copytree(checkpoint, copy).glob("critic_exp_avg/*.safetensors"))
    whole, name = file.read_bytes(), file.relative_to(copy)
    assert found() == []
    file.write_bytes(whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:])
    assert found() == [f"{name} is not what was written"]
    file.write_bytes(whole[:-9])
    assert found()[0].startswith(f"{name} cannot be read")
    file.unlink()
    assert found() == [f"{name} is missing"]
    shutil.rmtree(copy)


def take_leg(folder, _, plan, leg, device):
    start, versions = leg
    model = Path(plan.job.model)
    learner = Learner(plan, load_config(model), model, device, SECONDS, resuming=bool(start))
    if start:
        load_checkpoint(learner, start)
    random = torch.get_rng_state()
    for version in versions:
        assert not learner.step(batch(version), version).skipped_updates
    assert torch.get_rng_state().equal(random), "a checkpoint would have to hold this state"
    Checkpoints(learner, SECONDS).save(folder).result()
    if folder.name == "another" and plan.precision != "bf16":
        check_damage(folder.with_name(f"copy-{dist.get_rank()}"), folder)
        check_guards(learner, versions[-1])
    dist.barrier(learner.everyone)


if __name__ == "__main__":
    parity_ranks.main(take_leg)
