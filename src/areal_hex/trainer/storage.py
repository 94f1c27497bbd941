"""Checkpoints and `final/`, both as whole tensors under their Hugging Face names.

Nothing in the files depends on the parallel layout or on Megatron's release. Optimiser state is
shared out over replicas, so it passes through the gradient buffer, which is idle between steps.
"""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from areal_hex.spec.architecture import Shapes
from areal_hex.spec.drafts import INDEX, Drafts, sync
from areal_hex.spec.errors import RunError
from areal_hex.spec.run import RunFolder
from areal_hex.trainer.groups import host_group
from areal_hex.trainer.learner import Learner
from areal_hex.trainer.model import Model
from areal_hex.trainer.network import Network, Progress
from areal_hex.trainer.tensors import Pick, gradient, load_tensors, weight, whole_tensors
from areal_hex.weights.flat import DTYPES, buckets, digest, size_of

FILE_BYTES = 2 * 10**9
STATES = ("weights", "exp_avg", "exp_avg_sq")
CAUSE_BYTES = 1024

File = tuple[Path, dict[str, Tensor] | bytes]


def _own_files(
    learner: Learner,
    model: Model,
    folder: Path,
    pick: Pick,
    dtype: torch.dtype,
    loads: list[int],
    stem: str = "model",
) -> Iterator[File]:
    """This rank's share of a model's files, in host memory.

    Each goes to that rank of its stage which has the fewest values so far, as `loads` counts them.
    """
    plan = learner.plan
    files: list[tuple[int, Shapes]] = [
        (stage, shapes)
        for stage, layers in enumerate(plan.trainer.layer_ranges)
        for shapes in buckets(model.tensors(layers), FILE_BYTES // dtype.itemsize)
    ]
    names = [f"{stem}-{n:05d}-of-{len(files):05d}.safetensors" for n in range(1, len(files) + 1)]
    if dist.get_rank() == 0:
        holders = {t: name for name, (_, held) in zip(names, files, strict=True) for t in held}
        index = {
            "metadata": {"total_size": sum(size_of(held) for _, held in files) * dtype.itemsize},
            "weight_map": holders,
        }
        yield folder / INDEX, json.dumps(index, indent=2).encode()
    for name, (stage, shapes) in zip(names, files, strict=True):
        if stage != learner.stage:
            continue
        writer = loads.index(min(loads))
        loads[writer] += size_of(shapes)
        if writer // learner.block == learner.place // learner.block:
            ours, whole = writer == learner.place, whole_tensors(model, shapes, pick)
            if tensors := {key: t.to("cpu", copy=True) for key, t in whole if ours}:
                yield folder / name, tensors
        learner.on_progress()


def _no_loads(learner: Learner) -> list[int]:
    return [0] * len(learner.plan.trainer.stages[learner.stage].devices)


def _digest(tensors: Iterable[tuple[str, Tensor]]) -> str:
    each = sorted((name, digest(tensor)) for name, tensor in tensors)
    return xxhash.xxh3_64_hexdigest(json.dumps(each).encode())


def _any_cause(cause: str, ranks: dist.ProcessGroup) -> str:
    """The same on all ranks, and empty only if it was on all."""
    ours = torch.tensor(list(cause.encode()[-CAUSE_BYTES:].ljust(CAUSE_BYTES)), dtype=torch.uint8)
    causes = [torch.empty_like(ours) for _ in range(ranks.size())]
    dist.all_gather(causes, ours, ranks)
    return max(row.numpy().tobytes().strip() for row in causes).decode(errors="replace")


def _write(path: Path, content: dict[str, Tensor] | bytes) -> None:
    try:
        path.parent.mkdir(exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            save_file(content, path, metadata={"format": "pt", "xxh3": _digest(content.items())})
        sync(path)
        sync(path.parent)
    except (OSError, SafetensorError) as error:
        raise RunError(f"could not write {path}: {error}") from error


def _own_shards(network: Network, state: str) -> Iterator[tuple[Tensor, Tensor]]:
    """This replica's pieces of one 32-bit state, each with its place in the gradient buffer."""
    for distributed in network.optimizer.chained_optimizers:
        adam = distributed.optimizer
        for parameter, (group, index) in distributed.model_param_group_index_map.items():
            master = adam.param_groups[group]["params"][index]
            shard = master.data if state == "weights" else adam.state[master][state]
            yield shard, parameter.main_grad.view(-1)[network.shards[parameter]]


def _snapshot(learner: Learner, folder: Path) -> Iterator[File]:
    learner.drop_early_work()
    loads = _no_loads(learner)
    for network in learner.networks:
        ddp, prefix = network.ddp, network.model.prefix
        for state in STATES:
            ddp.zero_grad_buffer()
            for shard, place in _own_shards(network, state):
                place.copy_(shard)
            for buffer in ddp.buffers + ddp.expert_parallel_buffers:
                if buffer.data_parallel_group.size() > 1:
                    dist.all_reduce(buffer.grad_data, group=buffer.data_parallel_group)
            own = folder / f"{prefix}{state}"
            yield from _own_files(learner, network.model, own, gradient, torch.float32, loads)
        if dist.get_rank() == 0:
            progress = json.dumps(dataclasses.asdict(network.progress)).encode()
            yield folder / f"{prefix}optimizer.json", progress


class Checkpoints:
    """Training waits only for a snapshot in host memory, which a thread on each rank writes."""

    def __init__(self, learner: Learner, seconds: float) -> None:
        self._learner, self._thread = learner, ThreadPoolExecutor(1)
        self._timeout = timedelta(seconds=seconds)
        self._writers = host_group(seconds)
        self.files_written = 0

    def save(self, folder: Path) -> Future[None]:
        """Ends once all ranks' files are on disk. If one rank fails, all fail with its cause."""
        return self._thread.submit(self._write_all, list(_snapshot(self._learner, folder)))

    def _write_all(self, files: list[File]) -> None:
        cause = ""
        try:
            while files:
                _write(*files.pop())
                self.files_written += 1
        except RunError as error:
            cause = str(error)
            files.clear()
        dist.monitored_barrier(self._writers, self._timeout)  # it names who is missing
        if cause := _any_cause(cause, self._writers):
            raise RunError(cause)


def damage_in(folder: Path, prefixes: Iterable[str], rank: int = 0, ranks: int = 1) -> str:
    """What is wrong with this rank's share of the files. A failing disk is no damage."""
    path, files = folder, []
    try:
        for prefix in prefixes:
            Progress(**json.loads((path := folder / f"{prefix}optimizer.json").read_text()))
            for state in STATES:
                index = json.loads((path := folder / f"{prefix}{state}" / INDEX).read_text())
                files += [path.with_name(name) for name in set(index["weight_map"].values())]
        for path in sorted(files)[rank::ranks]:
            path.open("rb").close()  # safetensors calls any file that it cannot open missing
            with safe_open(path, "pt") as file:
                found = _digest((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
                if (file.metadata() or {}).get("xxh3", found) != found:
                    return f"{path.relative_to(folder)} is not what was written"
    except FileNotFoundError:
        return f"{path.relative_to(folder)} is missing"
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        return f"{path.relative_to(folder)} cannot be read ({error})"
    return ""


def require_whole(learner: Learner, checkpoint: Path, drafts: Drafts) -> None:
    """Ends the round if it is not, so that the controller goes back to the one before as well."""
    prefixes, rank = [network.model.prefix for network in learner.networks], dist.get_rank()
    damage = damage_in(checkpoint / "trainer", prefixes, rank, dist.get_world_size())
    if damage := _any_cause(damage, learner.everyone):
        told = "" if rank else drafts.set_aside(checkpoint, damage)
        raise RunError(_any_cause(told, learner.everyone))


def _load(network: Network, folder: Path) -> None:
    model, prefix = network.model, network.model.prefix
    network.ddp.zero_grad_buffer()
    network.optimizer.step()  # makes Adam create its state; all that it changes is replaced below
    for state in STATES:
        load_tensors(model, folder / f"{prefix}{state}", gradient)
        for shard, place in _own_shards(network, state):
            shard.copy_(place)
    load_tensors(model, folder / f"{prefix}weights", weight)
    network.restore(Progress(**json.loads((folder / f"{prefix}optimizer.json").read_text())))
    for distributed in network.optimizer.chained_optimizers:
        for group in distributed.optimizer.param_groups:
            if "step" in group:  # Transformer Engine's Adam counts by group, torch's by parameter
                group["step"] = network.progress.updates
        for slot in distributed.optimizer.state.values():
            if "step" in slot:
                slot["step"].fill_(network.progress.updates)


def load_checkpoint(learner: Learner, folder: Path) -> None:
    for network in learner.networks:
        _load(network, folder)


def export_model(learner: Learner, run: RunFolder, drafts: Drafts) -> None:
    draft, dtype = drafts.path / "final", DTYPES[learner.plan.precision]
    if dist.get_rank() == 0:
        draft.mkdir()
        for file in sorted(run.model.rglob("*")):
            if file.is_file():
                _write(draft / file.relative_to(run.model), file.read_bytes())
        # With the original dtype left in, `from_pretrained` could round the training away.
        config = json.loads((draft / "config.json").read_text())
        config["dtype"] = config["torch_dtype"] = str(dtype).removeprefix("torch.")
        _write(draft / "config.json", json.dumps(config, indent=2).encode())
    dist.barrier(learner.everyone)
    model, loads = learner.policy.model, _no_loads(learner)
    stem = f"model-{drafts.path.name}" if run.final.name in os.listdir(run.path) else "model"
    for own in _own_files(learner, model, draft, weight, dtype, loads, stem):
        _write(*own)
    dist.barrier(learner.everyone)
    if dist.get_rank() == 0:
        drafts.replace_model(draft, run.final)
