"""Run by test_parity.py, once a rank: take each listed step, and note how far off it is."""

import json
import pickle
import sys
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from areal_hex.spec.architecture import EMBEDDING
from areal_hex.spec.errors import RunError
from areal_hex.spec.model import load_config
from areal_hex.trainer import head, storage
from areal_hex.trainer.learner import Learner
from areal_hex.trainer.storage import Checkpoints, load_checkpoint
from areal_hex.trainer.tensors import gradient, weight, whole_tensors

SECONDS = 300
head.LOGIT_CHUNK_TOKENS = 7
storage.FILE_BYTES = 50_000


def held_tensors(learner, pick):
    """The stage's tensors, with the last stage's copy of a tied embedding."""
    shapes = dict(learner.shapes)
    if learner.model.post_process and learner.plan.shape.tie_word_embeddings:
        shapes[EMBEDDING] = learner.plan.shape.tensors()[EMBEDDING]
    return {name: t.cpu().clone() for name, t in whole_tensors(learner.model, shapes, pick)}


def whole_gradient(learner):
    """After the reduction, each replica holds only its slice of the buffer."""
    for buffer in learner.ddp.buffers + learner.ddp.expert_parallel_buffers:
        replicas = buffer.data_parallel_group
        for bucket in buffer.buckets:
            own = bucket.grad_data.chunk(replicas.size())[replicas.rank()].clone()
            dist.all_gather_into_tensor(bucket.grad_data, own, group=replicas)
    return held_tensors(learner, gradient)


def distance(ours, theirs):
    return torch.cat(
        [(t.float().cpu() - theirs[name]).flatten() for name, t in ours.items()]
    ).norm()


def checked_step(learner, reference, version):
    groups, start, (loss, norm, gradients, clipped), wanted = reference
    seen, update = [], learner.optimizer.step_with_ready_grads
    learner.optimizer.step_with_ready_grads = lambda: (
        seen.append(whole_gradient(learner)),
        update(),
    )
    inputs = weakref.WeakValueDictionary()
    for layer in learner.model.decoder.layers[1:]:
        layer.input_layernorm.register_forward_pre_hook(
            lambda _, given: inputs.update({id(given[0]): given[0]})
        )
    # The second step starts early, and some layouts have the whole batch before they must train.
    arrivals = range(1, 3 + learner.plan.trainer.cp % 2) if version else ()
    early = sum(learner.prepare(groups[:count], version) for count in arrivals)
    trained = learner.step(groups, version)
    assert trained.seconds > early
    assert not inputs, "activations outlive the step"
    ours = held_tensors(learner, weight)
    return {
        "logprob": trained.logprob_gap,
        "loss": abs(trained.loss - loss),
        "gradient": max(
            distance(got, want) / distance(got, dict.fromkeys(got, 0)).clamp(min=1e-9)
            for got, want in zip(seen, gradients, strict=True)
        ),
        "norm": abs(trained.grad_norm / norm - 1),
        "update": distance(ours, wanted) / distance({name: start[name] for name in ours}, wanted),
        "clip_fraction": abs(trained.clip_fraction - clipped),
    }


def take_step(folder, version, plan, reference, device):
    """The first step starts from the model and saves; the second starts from that checkpoint."""
    model = Path(plan.job.model)
    learner = Learner(plan, load_config(model), None if version else model, device, SECONDS)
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
    dist.barrier(learner.everyone)


def main():
    steps, rank = pickle.loads(Path(sys.argv[1]).read_bytes()), int(sys.argv[2])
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
