"""A prompt's responses on their way to the trainer, and what is recorded of them afterwards."""

from dataclasses import dataclass, field
from statistics import fmean, pstdev

from areal_hex.spec.records import GroupRecord, StepRecord
from areal_hex.wire import messages as m


@dataclass
class Group:
    row: int
    epoch: int
    prompt: bytes
    birth: int
    deadline: int
    replica: str = ""
    open: dict[int, int] = field(default_factory=dict)
    """The responses that `replica` still works on, each with the tokens that it came with."""
    first_pass: float = 0
    destination: str | None = None
    recalled: dict[int, m.Response] = field(default_factory=dict)
    moves: int = 0
    responses: dict[int, m.Response] = field(default_factory=dict)
    rewards: dict[int, float] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    oldest_version: int = 2**63
    interruptions: int = 0
    truncated: int = 0

    def start(self, replica: str, begun: dict[int, m.Response], size: int) -> None:
        self.open = {i: r.length for i, r in begun.items()} or dict.fromkeys(range(size), 0)
        self.replica, self.destination, self.recalled = replica, None, {}
        self.moves += bool(begun)

    def hand_in(self, index: int, response: m.Response) -> int:
        """Returns how many of its tokens `replica` made."""
        if response.unfinished:
            self.recalled[index] = response
        else:
            self.responses[index] = response
            self.lengths.append(response.length)
            self.oldest_version = min(self.oldest_version, response.oldest_version)
            self.interruptions += len(response.spans) - 1
            self.truncated += response.truncated
        return response.length - self.open.pop(index)

    def for_trainer(self) -> m.Group:
        """The tokens leave with it."""
        order = sorted(self.responses)
        responses = [self.responses.pop(index) for index in order]
        return m.Group(self.prompt, responses, [self.rewards[index] for index in order])


def step_records(
    batch: list[Group], version: int, trained: m.Trained, failed_groups: int, now: float
) -> list[GroupRecord | StepRecord]:
    step, lengths = version + 1, [length for group in batch for length in group.lengths]
    return [
        *(GroupRecord(g.row, g.epoch, "trained", step, g.oldest_version) for g in batch),
        StepRecord(
            step=step,
            time=now,
            response_tokens=sum(lengths),
            reward_mean=fmean(reward for group in batch for reward in group.rewards.values()),
            max_staleness=version - min(group.oldest_version for group in batch),
            logprob_gap=trained.logprob_gap,
            interruptions=sum(group.interruptions for group in batch),
            responses=len(lengths),
            truncated=sum(group.truncated for group in batch),
            failed_groups=failed_groups,
            loss=trained.loss,
            grad_norm=trained.grad_norm,
            clip_fraction=trained.clip_fraction,
            train_seconds=trained.seconds,
            prompt_mean=fmean(len(group.prompt) // 4 for group in batch),
            response_std=pstdev(lengths),
            moves=sum(group.moves for group in batch),
        ),
    ]
