"""What a resumed run may change, and what would make it another experiment."""

import filecmp
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from areal_hex.data.checking import check_copy
from areal_hex.data.templates import load_tokenizer
from areal_hex.launcher.checks import check_model
from areal_hex.launcher.prepare import prompt_room
from areal_hex.rewards.observations import Observations
from areal_hex.spec import fingerprints
from areal_hex.spec.data import Source
from areal_hex.spec.errors import InputError
from areal_hex.spec.job import Job
from areal_hex.spec.plan import Plan
from areal_hex.spec.prompts import Prompts
from areal_hex.spec.records import Outcome
from areal_hex.spec.run import RunFolder, write_record

# The run's copy of the data, and the order of its rows, were made from these.
FIXED = ("seed", "data.chat_template", "data.template_options", "data.system_prompt",
         "data.prompt_suffix")  # fmt: skip


def _refuse(key: str, before: Any, after: Any) -> InputError:
    return InputError(
        f"a resumed run cannot change its {key}: it has {json.dumps(before)}, not "
        f"{json.dumps(after)}. For that, launch a new run"
    )


def _keys(job: Job) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for name, value in job.model_dump(mode="json").items():
        is_section = isinstance(value, dict) and name != "environment"
        keys |= {f"{name}.{key}": v for key, v in value.items()} if is_section else {name: value}
    return keys


def _as_copied(source: Source, *but: str) -> dict[str, Any]:
    return source.model_dump(exclude={"reward", *but}, exclude_none=True)


def _edited_files(run: RunFolder, job: Job, key: str) -> Iterator[str]:
    """A source may have moved, if its files are the same, or be gone."""
    old, new = getattr(run.plan.job.data, key), getattr(job.data, key)
    other = _refuse(f"data.{key}", [*map(_as_copied, old)], [*map(_as_copied, new)])
    if [_as_copied(one, "path") for one in old] != [_as_copied(one, "path") for one in new]:
        raise other
    for place, (before, after) in enumerate(zip(old, new, strict=True)):
        recorded = run.info.data_files.get(f"{key}/{place}", {})
        found = fingerprints.of_source(after, run.path) if recorded else {}
        if before.path != after.path and not (found and found == recorded):
            raise other
        yield from (str(Path(after.path, n)) for n in found if found[n] != recorded.get(n))


def _check_copies(run: RunFolder, plan: Plan) -> None:
    room = min(plan.context_tokens - plan.job.generation.max_new_tokens, prompt_room(plan))
    for copy in filter(Path.exists, (run.data, run.eval_data)):
        check_copy(prompts := Prompts(copy), run.plan.job, plan.job, held_out=copy == run.eval_data)
        if (row := prompts.one_longer_than(room)) is not None:
            raise InputError(
                f"the prompt of row {row} in {copy} is longer than the {room} tokens that the new "
                "plan has for it; raise data.max_prompt_tokens, or lower generation.max_new_tokens"
            )
    if plan.job.environment and plan.job.environment != run.plan.job.environment:
        Observations(load_tokenizer(run.model), plan.job)  # it refuses an unfit template


def _check_start(run: RunFolder, plan: Plan, saved: int) -> None:
    """The first model is read again only for want of a checkpoint, or as the reference."""
    old, new, folder = run.plan.job.model, plan.job.model, Path(run.info.model_folder)
    if old != new:
        if not (run.info.weight_files and (folder := Path(new)).is_absolute()):
            raise _refuse("model", old, new)
    elif saved and not plan.job.algorithm.needs_reference:
        return
    if not folder.is_dir():
        raise InputError(
            f"model: {folder} is gone, and the run has to read it. Put it back, or name a copy of "
            "it with --set model=FOLDER"
        )
    for copy in filter(Path.is_file, sorted(run.model.rglob("*"))):
        theirs = folder / copy.relative_to(run.model)
        if theirs.exists() and not filecmp.cmp(copy, theirs, shallow=False):
            raise InputError(
                f"a resumed run cannot change its model: {theirs} is not what this run began "
                f"with. That is kept as {copy}"
            )
    check_model(folder, plan.shape)
    fingerprints.require_same_weights(folder, run.info.weight_files)


def _placement(plan: Plan) -> str:
    trainer, pools = plan.trainer, plan.cluster.pools
    stages = [f"{len(s.devices)} {pools[s.pool].gpu.name} (tp {s.tp})" for s in trainer.stages]
    generating = [pools[g.pool].gpu.name for g in plan.generators for _ in g.devices]
    generators = [f"{generating.count(name)} {name}" for name in dict.fromkeys(generating)]
    return (
        f"training on {' + '.join(stages)} with cp {trainer.cp} and ep {trainer.ep}, "
        f"generating on {'the same' if plan.shares_device else ' + '.join(generators)}"
    )


def _changes(old: Plan, new: Plan) -> Iterator[str]:
    before, after = (_keys(plan.job) | {"precision": plan.precision} for plan in (old, new))
    for key, value in after.items():
        if before[key] != value:
            yield f"{key} changes from {json.dumps(before[key])} to {json.dumps(value)}"
    if _placement(old) != _placement(new):
        yield f"the plan changes from {_placement(old)} to {_placement(new)}"


def check(run: RunFolder, plan: Plan, last: Outcome, keep_data: bool = False) -> list[str]:
    """Refuses what would corrupt the experiment, and returns every other change, in words."""
    old, new, saved = run.plan.job, plan.job, run.last_checkpoint().ledger.version
    before, after = _keys(old), _keys(new)
    for key in FIXED:
        if before[key] != after[key]:
            raise _refuse(key, before[key], after[key])
    if run.plan.shape != plan.shape:
        raise _refuse("model's shape", run.plan.shape.model_dump(), plan.shape.model_dump())
    if saved and new.algorithm.critic and not old.algorithm.critic:
        raise InputError(
            f"a resumed run cannot gain a critic, as the checkpoint of step {saved} holds none; "
            f"keep algorithm.advantages at {old.algorithm.advantages}"
        )
    edited = [file for key in ("train", "eval") for file in _edited_files(run, new, key)]
    if edited and not keep_data:
        raise InputError(
            f"{edited[0]} has changed since the launch, and a resumed run cannot change its data. "
            "To go on with the run's own copy, add --keep-data; for the new data, launch anew"
        )
    _check_copies(run, plan)
    _check_start(run, plan, saved)
    done, finished = (old.steps, True) if last.state == "finished" else (saved, False)
    if new.steps < done + finished:
        raise InputError(
            f"{run.path} has done {done} steps; to train on, add --set steps={2 * done}"
        )
    kept = [f"{file} has changed; the run keeps its own copy" for file in dict.fromkeys(edited)]
    return [*kept, *_changes(run.plan, plan)]


def record(run: RunFolder, plan: Plan, changes: list[str]) -> None:
    """Once the new attempt is certain, and before its plan is in force."""
    if plan.job.model != run.plan.job.model:
        write_record(run.info_file, msgspec.structs.replace(run.info, model_folder=plan.job.model))
    for change in changes:
        run.add_event("resume", change)
