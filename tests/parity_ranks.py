"""Run by test_parity.py, once a rank: take each listed step, and note how far off it is."""

import json
import sys
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import areal_hex.trainer.network
from areal_hex.spec.architecture import EMBEDDING
from areal_hex.spec.errors import RunError
from areal_hex.spec.model import load_config
from areal_hex.trainer import head, storage
from areal_hex.trainer.learner import Learner
from areal_hex.trainer.network import UPDATES_TO_DOUBLE
from areal_hex.trainer.storage import Checkpoints, load_checkpoint
from areal_hex.trainer.tensors import gradient, weight, whole_tensors

SECONDS = 300
head.LOGIT_CHUNK_TOKENS = 7
storage.FILE_BYTES = 50_000
areal_hex.trainer.network.FIRST_SCALE = 2.0**22  # at which fp16 overflows


def held_tensors(learner, model, pick):
    """The stage's tensors, with the last stage's copy of a tied embedding."""
    shapes = model.tensors(learner.plan.trainer.layer_ranges[learner.stage])
    if model.post_process and model.share_embeddings_and_output_weights:
        shapes[EMBEDDING] = learner.plan.shape.tensors()[EMBEDDING]
    return {name: t.cpu().clone() for name, t in whole_tensors(model, shapes, pick)}


def watch_gradients(learner, network):
    """A list that gets the whole gradient of each update."""
    seen, update = [], network.optimizer.step_with_ready_grads

    def step():
        """After the reduction, each replica holds only its slice of the buffer."""
        for buffer in network.ddp.buffers + network.ddp.expert_parallel_buffers:
            replicas = buffer.data_parallel_group
            for bucket in buffer.buckets:
                own = bucket.grad_data.chunk(replicas.size())[replicas.rank()].clone()
                dist.all_gather_into_tensor(bucket.grad_data, own, group=replicas)
        seen.append(held_tensors(learner, network.model, gradient))
        update()

    network.optimizer.step_with_ready_grads = step
    return seen


def distance(ours, theirs):
    return torch.cat(
        [(t.float().cpu() - theirs[name]).flatten() for name, t in ours.items()]
    ).norm()


def checked_step(learner, reference, version):
    groups, logged, tensors = reference
    seen = [watch_gradients(learner, network) for network in learner.networks]
    inputs = weakref.WeakValueDictionary()
    for layer in learner.policy.model.decoder.layers[1:]:
        layer.input_layernorm.register_forward_pre_hook(
            lambda _, given: inputs.update({id(given[0]): given[0]})
        )
    # The second step starts early, and some layouts have the whole batch before they must train.
    arrivals = range(1, 3 + learner.plan.trainer.cp % 2) if version else ()
    early = sum(learner.prepare(groups[:count], version) for count in arrivals)
    trained = learner.step(groups, version)
    assert trained.seconds > early
    assert not inputs, "activations outlive the step"
    measures = trained.measures | {"grad_norm": trained.grad_norm}
    if learner.plan.precision == "fp16":  # the checkpoint brings the scale that the first found
        assert (measures["overflows"] > 2) == (version == 0), measures
    gradient_errors, update_errors = [], []
    for network, ours, (start, gradients, wanted) in zip(
        learner.networks, seen, tensors, strict=True
    ):
        gradient_errors += [
            distance(got, want) / distance(got, dict.fromkeys(got, 0)).clamp(min=1e-9)
            for got, want in zip(ours, gradients, strict=True)
        ]
        after = held_tensors(learner, network.model, weight)
        update_errors.append(
            distance(after, wanted) / distance({n: start[n] for n in after}, wanted)
        )
    norms = {name for name in measures if name.endswith("norm")}
    return {
        "logprob": trained.logprob_gap,
        "loss": abs(trained.loss - logged["loss"]),
        "gradient": torch.stack(gradient_errors).max(),
        "norm": max(abs(measures[name] / logged[name] - 1) for name in norms),
        "update": torch.stack(update_errors).max(),
        "clip_fraction": abs(trained.clip_fraction - logged["clip_fraction"]),
        "measures": max(abs(measures[k] - logged[k]) for k in (measures.keys() & logged) - norms),
    }


def check_growth_and_hopeless_overflow(learner, groups):
    model, progress = learner.policy.model, learner.policy.progress
    progress.loss_scale, progress.since_overflow = 1, UPDATES_TO_DOUBLE - 1
    assert learner.step(groups, 2).measures["loss_scale"] == 2
    model.decoder.final_layernorm.weight.data.fill_(60_000)
    before = held_tensors(learner, model, weight)
    for group in groups:  # or a minibatch has no gradient to overflow
        group.rewards = [0, 1, 0, 1]
    assert [learner.step(groups, step).skipped_updates for step in (2, 3)] == [2, 2]
    with pytest.raises(RunError, match=r"3 steps in a row, up to step 5; .* may not fit fp16"):
        learner.step(groups, 4)
    assert not distance(held_tensors(learner, model, weight), before)


def take_step(folder, version, plan, reference, device):
    """The first step starts from the model and saves; the second starts from that checkpoint."""
    model = Path(plan.job.model)
    learner = Learner(plan, load_config(model), model, device, SECONDS, resuming=bool(version))
    if version:
        load_checkpoint(learner, folder)
    errors = {kind: float(e) for kind, e in checked_step(learner, reference, version).items()}
    (folder / f"errors-{version}-{dist.get_rank()}.json").write_text(json.dumps(errors))
    checkpoints = Checkpoints(learner, SECONDS)
    if not version:  # neither work before the snapshot nor a step after it may show in the files
        learner.prepare(reference[0][:2], 1)
        writing = checkpoints.save(folder)
        learner.step(reference[0], 1)
        writing.result()
    elif folder.name == "ep":
        last = dist.get_rank() == dist.get_world_size() - 1
        with pytest.raises(RunError, match=r"could not write .*absent.*No such file"):
            checkpoints.save(folder / "absent" if last else folder).result()
    elif folder.name == "alone-fp16":
        check_growth_and_hopeless_overflow(learner, reference[0])
    dist.barrier(learner.everyone)


def main(take_step=take_step):
    steps, rank = torch.load(sys.argv[1], weights_only=False), int(sys.argv[2])
    device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    for folder, version, plan, reference in steps:
        if rank < (ranks := len(plan.trainer.devices)):
            store = f"file://{folder}/store-{version}"
            dist.init_process_group(backend, store, timedelta(seconds=SECONDS), ranks, rank)
            take_step(folder, version, plan, reference, device)
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
