"""The records that a run folder stores."""

from typing import Literal

from msgspec import Struct

from areal_hex.spec.cluster import Role

Ending = Literal["finished", "failed", "stopped"]
GradingFault = Literal["crash", "timeout", "not_finite"]


class RunInfo(Struct, kw_only=True):
    """`run.json`. Its format version covers every record in the folder."""

    format: int = 1
    model_folder: str
    stop_tokens: list[int]
    weight_files: dict[str, str] = {}  # fingerprints
    data_files: dict[str, dict[str, str]] = {}  # the same, for `train/0` and each other source


class StepRecord(Struct):
    """A line of `metrics.jsonl`."""

    step: int
    time: float
    response_tokens: int
    reward_mean: float
    max_staleness: int
    logprob_gap: float | None
    interruptions: int
    responses: int
    truncated: int
    failed_groups: int
    loss: float
    grad_norm: float
    clip_fraction: float
    train_seconds: float
    prompt_mean: float
    response_std: float
    moves: int = 0
    filtered_groups: int = 0
    observed_tokens: int = 0
    turns_mean: float = 1
    grading_failures: dict[GradingFault, int] = {}
    reward_parts: dict[str, float] = {}
    measures: dict[str, float] = {}
    skipped_updates: int = 0
    gaps_by_gpu: dict[str, dict[int, float]] = {}


class EvaluationRecord(Struct):
    """A line of `evaluations.jsonl`. Rows whose grading failed are in none of the means."""

    step: int
    time: float
    data: str
    rows: int
    failed_rows: int
    accuracy: float | None = None
    pass_at: dict[int, float] = {}
    reward_mean: float | None = None
    response_mean: float | None = None
    truncated: int = 0


class TrainerTiming(Struct, tag="trainer"):
    """A line of an attempt's `timings.jsonl`. Roles that share a device share its seconds."""

    step: int
    seconds: float
    graded: int = 0  # responses since the step before
    grading_seconds: float = 0  # summed over the reward workers


class GeneratorTiming(Struct, tag="generator"):
    """A line of `timings.jsonl`: how a replica got a version, and what it did while it held it."""

    replica: int
    version: int
    update_seconds: float
    swap_seconds: float
    link_gb_per_s: float
    seconds: float = 0
    response_seconds: float = 0  # summed over the running responses
    tokens: int = 0
    most_tokens: int = 0  # of any one response
    cached_tokens: float = 0  # summed over the tokens made
    prefill_tokens: float = 0
    prefill_positions: float = 0  # summed over the tokens prefilled


class StartTiming(Struct, tag="start"):
    """A line of `timings.jsonl`: how long after the controller's start a role said Hello."""

    role: str
    seconds: float


Timing = TrainerTiming | GeneratorTiming | StartTiming


class GroupRecord(Struct, omit_defaults=True):
    """A line of `groups.jsonl`."""

    row: int
    epoch: int
    outcome: Literal["trained", "filtered", "failed"]
    step: int | None = None
    oldest_version: int | None = None
    reason: str | None = None


class LedgerState(Struct):
    """Prompts are numbered through all epochs. Those below `issued` have ended, except `owed`."""

    version: int = 0
    issued: int = 0
    owed: list[int] = []


class CheckpointInfo(Struct, kw_only=True):
    """A checkpoint's `ledger.json`, with the length that both histories had at that moment."""

    format: int = 1
    ledger: LedgerState
    metrics_bytes: int = 0
    groups_bytes: int = 0


class Process(Struct):
    """`python` is a command. `gpus` count within what the node's job was given."""

    name: str
    role: Role
    index: int
    python: list[str]
    threads: int = 1
    device: Literal["cuda", "cpu"] = "cpu"
    gpus: list[int] = []

    @property
    def ends_round(self) -> bool:
        """Whether its death does. The others come and go within a round."""
        return self.role in ("controller", "trainer")


class Outcome(Struct):
    """How an attempt, a round or a part of them ended. `process` is whose log explains it."""

    state: Ending
    time: float
    cause: str | None = None
    process: str | None = None


class Allocation(Struct, kw_only=True):
    """One SLURM job, or the one group of processes of a local run. `nodes` hold processes."""

    name: str
    pool: str | None
    nodes: list[list[Process]]
    node_names: list[str] = []
    gpus_per_node: int = 0
    cpus_per_node: int
    memory_gb_per_node: int
    service_cpus: int = 0
    usd_per_gpu_hour: float = 0
    usd_per_cpu_hour: float = 0
    interface: str | None = None
    job_name: str = ""
    job_id: str | None = None
    user: int | None = None
    submitted: float = 0
    released: float | None = None
    queued_seconds: float = 0  # before its latest start, or that of the job before it
    restarts: int = 0  # as SLURM counts them
    faults: list[Outcome] = []  # of the jobs before it, in a row with no checkpoint made

    @property
    def log_name(self) -> str:
        return f"job-{self.name}"

    @property
    def label(self) -> str:
        return f"SLURM job {self.job_id} ({self.name})"

    @property
    def processes(self) -> list[Process]:
        return [process for node in self.nodes for process in node]

    def holds(self, role: Role) -> bool:
        return any(process.role == role for process in self.processes)

    @property
    def essential(self) -> bool:
        """No round can go on without it."""
        return any(process.ends_round for process in self.processes)

    @property
    def usd_per_hour(self) -> float:
        gpus = self.gpus_per_node * len(self.nodes)
        return gpus * self.usd_per_gpu_hour + self.service_cpus * self.usd_per_cpu_hour


class ProcessId(Struct):
    """The start time tells a process from a later one with the same pid."""

    host: str
    pid: int
    started: float


class Launch(Struct):
    """An attempt's `launch.json`: the jobs that should exist, and those that no longer should.

    `owner` is the local node agent, or the submitting command.
    """

    launcher: Literal["slurm", "local"]
    time: float
    allocations: list[Allocation]
    owner: ProcessId
    retired: list[Allocation] = []
    submitting: bool = False


class NodeRecord(Struct):
    """One life of a node agent. It rewrites `seen` for as long as it lives."""

    allocation: str
    host: str
    started: float
    seen: float
    pids: dict[str, int]
    job_id: str | None = None
    node: int = 0
    restarts: int = 0  # of its job
    deadline: float | None = None  # its job's end, which SLURM 23.02 and later tell
    restarted: dict[str, int] = {}  # by process, within rounds
    round: int = 0  # whose processes it runs, if any
    warned: bool = False  # by a signal, that its job is about to end
    supervises: bool = False
    ended: bool = False


class Event(Struct):
    """A file in `events/`: a failure, a restart or a change of plan, with its reason."""

    time: float
    kind: str
    text: str
    process: str | None = None


class Dismissal(Struct):
    """`life` tells a process from a later one of its name. Unless `for_good`, it starts again."""

    life: str
    cause: str
    for_good: bool = False
