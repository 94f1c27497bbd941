"""The run folder. It holds only appended files and atomic renames, which NFS and Lustre keep."""

import contextlib
import fnmatch
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from areal_hex.spec.errors import InputError
from areal_hex.spec.model import ModelConfig, load_config, read_json
from areal_hex.spec.plan import Plan, check_format, load_plan
from areal_hex.spec.records import (
    Allocation,
    CheckpointInfo,
    Dismissal,
    Ending,
    EvaluationRecord,
    Event,
    Launch,
    LedgerState,
    NodeRecord,
    Outcome,
    RunInfo,
    StepRecord,
    Timing,
)


def write_whole(path: Path, content: bytes, *, mode: int = 0o666, replace: bool = True) -> None:
    """The file appears whole or not at all. Without `replace`, the first writer wins."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileExistsError):
            (os.replace if replace else os.link)(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_record(path: Path, record: Any, **options: Any) -> None:
    write_whole(path, msgspec.json.encode(record) + b"\n", **options)


def listed(folder: Path, pattern: str = "[!.]*") -> list[Path]:
    """Path's own `glob` and `exists` take a file system's errors for absence."""
    try:
        return [folder / name for name in sorted(fnmatch.filter(os.listdir(folder), pattern))]
    except FileNotFoundError:
        return []


def _is_there(path: Path) -> bool:
    # Listing the folder makes an NFS client forget that it once found the file missing.
    try:
        return path.name in os.listdir(path.parent)
    except FileNotFoundError:
        return False


def read_record[Record](path: Path, kind: type[Record]) -> Record | None:
    if not _is_there(path):
        return None
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _read_lines(path: Path, kind: Any) -> list[Any]:
    written = path.read_bytes() if _is_there(path) else b""
    try:
        return msgspec.json.Decoder(kind).decode_lines(written.rpartition(b"\n")[0])
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _read_note(path: Path) -> str | None:
    return path.read_text() if _is_there(path) else None


class Attempt:
    """One `launch` or `resume`: its jobs, keys and addresses, and how it ended.

    A round is one life of the controller and the trainer within it, from the last checkpoint.
    """

    def __init__(self, path: Path, round_number: int = 1) -> None:
        self.path, self.round = path, round_number
        self.round_folder = path / "rounds" / str(round_number)
        self.launch_file = path / "launch.json"
        self.nodes_folder = path / "nodes"
        self.timings_file = path / "timings.jsonl"
        self.environment_file = path / "environment.json"
        self.proposed_plan_file = path / "proposed-plan.json"

    def latest(self) -> "Attempt":
        """This attempt, in its newest round."""
        folders = listed(self.round_folder.parent, "[0-9]*")
        return Attempt(self.path, max((int(folder.name) for folder in folders), default=1))

    @property
    def run(self) -> "RunFolder":
        return RunFolder(self.path.parents[1])

    def launch(self) -> Launch | None:
        return read_record(self.launch_file, Launch)

    def write_node(self, node: NodeRecord) -> None:
        name = f"{node.job_id or 'local'}.{node.node}.{node.restarts}.json"
        write_record(self.nodes_folder / name, node)

    def _read_nodes(self, names: Iterable[str]) -> Iterator[NodeRecord]:
        for name in names:
            with contextlib.suppress(msgspec.DecodeError):  # its node lost power as it wrote
                yield msgspec.json.decode((self.nodes_folder / name).read_bytes(), type=NodeRecord)

    def nodes(self) -> list[NodeRecord]:
        """Every life of every agent, oldest first."""
        lives = self._read_nodes(file.name for file in listed(self.nodes_folder))
        return sorted(lives, key=lambda node: node.started)

    def latest_nodes(self, jobs: Iterable[Allocation]) -> Iterator[NodeRecord]:
        """The newest life of each agent of these jobs."""
        names = sorted(os.listdir(self.nodes_folder), key=lambda name: (len(name), name))
        newest = {name.rsplit(".", 2)[0]: name for name in names}
        places = (f"{job.job_id or 'local'}.{n}" for job in jobs for n in range(len(job.nodes)))
        return self._read_nodes(newest[place] for place in places if place in newest)

    def timings(self) -> list[Timing]:
        return _read_lines(self.timings_file, Timing)

    def outcome(self) -> Outcome | None:
        return read_record(self.path / "outcome.json", Outcome)

    def end(self, state: Ending, cause: str | None = None, process: str | None = None) -> None:
        """Only the first call counts: later failures are consequences of the first."""
        if not self.outcome():  # on a full disk, trying would fail
            outcome = Outcome(state, time.time(), cause, process)
            write_record(self.path / "outcome.json", outcome, replace=False)
        self.environment_file.unlink(missing_ok=True)

    def request_stop(self, reason: str = "") -> None:
        write_whole(self.path / "stop", reason.encode(), replace=False)

    def stop_request(self) -> str | None:
        return _read_note(self.path / "stop")

    def request_pause(self, reason: str) -> None:
        """The controller then saves a checkpoint and ends this round."""
        self.mark("pause", reason)

    def pause_request(self) -> str | None:
        return self.read_mark("pause")

    def end_round(self, state: Ending, cause: str, process: str | None = None) -> None:
        """`stopped` after a pause, and `failed` after a fault. Only the first call counts."""
        outcome = Outcome(state, time.time(), cause, process)
        self.mark("outcome.json", msgspec.json.encode(outcome).decode())

    def round_outcome(self) -> Outcome | None:
        return read_record(self.round_folder / "outcome.json", Outcome)

    def mark(self, name: str, text: str = "") -> None:
        """Notes a fact about this round. Only the first call counts."""
        if not self.marked(name):
            write_whole(self.round_folder / name, text.encode(), replace=False)

    def marked(self, name: str) -> bool:
        return _is_there(self.round_folder / name)

    def read_mark(self, name: str) -> str | None:
        return _read_note(self.round_folder / name)

    def give_up(self, names: Iterable[str], why: Outcome) -> None:
        """These processes are not started again in this attempt."""
        for name in names:
            write_record(self.path / f"{name}.lost", why, replace=False)
        self.run.add_event("given up", why.cause or "", why.process)

    def given_up(self) -> dict[str, Outcome]:
        files = listed(self.path, "[!.]*.lost")
        return {file.stem: why for file in files if (why := read_record(file, Outcome))}

    def dismiss(self, name: str, dismissal: Dismissal) -> None:
        """Asks the node agent to kill a generator or the reward server."""
        write_record(self.round_folder / f"{name}.dismissed", dismissal)

    def dismissal(self, name: str) -> Dismissal | None:
        return read_record(self.round_folder / f"{name}.dismissed", Dismissal)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.info_file = self.path / "run.json"
        self.plan_file = self.path / "plan.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.groups_file = self.path / "groups.jsonl"
        self.evaluations_file = self.path / "evaluations.jsonl"
        self.data, self.eval_data = self.path / "data", self.path / "eval-data"
        self.model = self.path / "model"
        self.checkpoints = self.path / "checkpoints"
        self.logs = self.path / "logs"
        self.scripts = self.path / "scripts"
        self.final = self.path / "final"

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        run = cls(path)
        if not run.info_file.is_file():
            dry = run.scripts.is_dir()
            reason = "holds a dry run, which launched nothing" if dry else "is not a run folder"
            raise InputError(f"{path} {reason}: it has no run.json")
        check_format(read_json(run.info_file), run.info_file)
        return run

    @cached_property
    def plan(self) -> Plan:
        return load_plan(self.plan_file)

    def plans(self) -> list[Plan]:
        """All that re-planning has replaced, oldest first, and then the one in force."""
        return [*map(load_plan, self._earlier_plans()), load_plan(self.plan_file)]

    def _earlier_plans(self) -> list[Path]:
        return sorted(listed(self.path / "plans", "[0-9]*.json"), key=lambda file: int(file.stem))

    def replace_plan(self, plan: Plan) -> None:
        (folder := self.path / "plans").mkdir(exist_ok=True)
        write_whole(folder / f"{len(self._earlier_plans()) + 1}.json", self.plan_file.read_bytes())
        write_whole(self.plan_file, plan.to_json().encode())
        self.__dict__.pop("plan", None)

    @cached_property
    def info(self) -> RunInfo:
        return msgspec.json.decode(self.info_file.read_bytes(), type=RunInfo)

    @cached_property
    def config(self) -> ModelConfig:
        return load_config(self.model)

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def attempts(self) -> list[Attempt]:
        folders = listed(self.path / "attempts", "[0-9]*")
        return [Attempt(folder) for folder in sorted(folders, key=lambda f: int(f.name))]

    def new_attempt(self, number: int) -> Attempt:
        attempt = Attempt(self.path / "attempts" / str(number))
        try:
            attempt.path.mkdir(parents=True)
        except FileExistsError:
            raise InputError(f"{self.path}: another command has just started this run") from None
        attempt.nodes_folder.mkdir()
        attempt.round_folder.mkdir(parents=True)
        return attempt

    def steps(self) -> list[StepRecord]:
        return _read_lines(self.metrics_file, StepRecord)

    def steps_if_readable(self) -> list[StepRecord]:
        """For those who must not fail over it. The controller mends the file as it next saves."""
        try:
            return self.steps()
        except InputError:
            return []

    def evaluations(self) -> list[EvaluationRecord]:
        return _read_lines(self.evaluations_file, EvaluationRecord)

    def add_event(self, kind: str, text: str, process: str | None = None) -> None:
        """A file for each, since appending from several nodes is not safe on NFS."""
        (folder := self.path / "events").mkdir(exist_ok=True)
        name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
        write_record(folder / name, Event(time.time(), kind, text, process))

    def event_files(self) -> list[Path]:
        return listed(self.path / "events", "[!.]*.json")

    def events(self) -> list[Event]:
        return [msgspec.json.decode(file.read_bytes(), type=Event) for file in self.event_files()]

    def checkpoint(self, version: int) -> Path:
        return self.checkpoints / f"step-{version:08d}"

    def saved_checkpoints(self) -> list[Path]:
        return listed(self.checkpoints, "step-" + "[0-9]" * 8)

    def last_checkpoint(self) -> CheckpointInfo:
        """Where a new round starts. With nothing saved, that is the beginning."""
        for checkpoint in reversed(self.saved_checkpoints()):
            with contextlib.suppress(InputError):  # the controller names it and sets it aside
                return read_ledger(checkpoint)
        return CheckpointInfo(ledger=LedgerState())


def read_ledger(checkpoint: Path) -> CheckpointInfo:
    info = read_record(checkpoint / "ledger.json", CheckpointInfo)
    if not info or info.ledger.version != int(checkpoint.name.removeprefix("step-")):
        raise InputError(f"{checkpoint} has no ledger.json for its step")
    return info


def last_lines(log: Path, count: int) -> list[str]:
    """The end of a log, back to the start of its process's latest life at most."""
    if not _is_there(log):
        return []
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - 200 * count, 0))
        text = file.read().decode(errors="replace")
    return text[max(text.rfind("--- attempt "), 0) :].strip().splitlines()[-count:]
