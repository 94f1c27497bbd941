"""What is recorded of a step: its batch, and the groups that ended untrained meanwhile."""

from collections import Counter, defaultdict
from statistics import fmean, pstdev

from areal_hex.controller.groups import Group
from areal_hex.spec.records import GradingFault, GroupRecord, StepRecord
from areal_hex.wire import messages as m


class Tally:
    """It keeps no tokens. Filtered groups count in the reward, or it could only ever be mixed."""

    def __init__(self, version: int) -> None:
        self._version = version
        self._trained: list[GroupRecord] = []
        self.makers: list[str] = []  # of each placed group, where one generator made all of it
        self._gpus: list[str] = []
        self._rewards: list[float] = []
        self._parts: defaultdict[str, list[float]] = defaultdict(list)
        self._lengths: list[int] = []
        self._counts: Counter[str] = Counter()
        self._faults: Counter[GradingFault] = Counter()

    def failed(self, group: Group) -> GroupRecord:
        self._counts["failed"] += 1
        self._faults.update(failure.kind for failure in group.failures)
        return GroupRecord(group.row, group.epoch, "failed", reason=group.failures[0].reason)

    def filtered(self, group: Group) -> GroupRecord:
        self._counts["filtered"] += 1
        self._note_rewards(group)
        reason = f"every response got {group.rewards[0]:g}"
        return GroupRecord(group.row, group.epoch, "filtered", reason=reason)

    def placed(self, group: Group, gpu: str) -> None:
        self.makers.append("" if group.moves else group.replica)
        self._gpus.append("" if group.moves else gpu)
        step, counts = self._version + 1, self._counts
        self._trained.append(
            GroupRecord(group.row, group.epoch, "trained", step, group.oldest_version)
        )
        self._note_rewards(group)
        counts.update(moves=group.moves, prompt=len(group.prompt) // 4)
        for response in group.responses.values():
            observations = sum(version == m.OBSERVED for version, _ in response.spans)
            self._lengths.append(response.length)
            counts["sampled"] += response.sampled
            counts["truncated"] += response.truncated
            counts["turns"] += observations + 1
            counts["interruptions"] += len(response.spans) - 2 * observations - 1

    def _note_rewards(self, group: Group) -> None:
        for grade in group.grades.values():
            self._rewards.append(grade.reward)
            for name, value in grade.parts.items():
                self._parts[name].append(value)

    def _gaps_by_gpu(self, trained: m.Trained) -> dict[str, dict[int, float]]:
        sums: defaultdict[tuple[str, int], list[tuple[float, int]]] = defaultdict(list)
        for gpu, gaps in zip(self._gpus, trained.gaps, strict=False):
            for age in gaps if gpu else ():
                sums[gpu, age].append(gaps[age])
        means: defaultdict[str, dict[int, float]] = defaultdict(dict)
        for (gpu, age), parts in sorted(sums.items()):
            total, tokens = map(sum, zip(*parts, strict=True))
            means[gpu][age] = float(f"{total / tokens:.3g}")
        return dict(means)

    def records(self, trained: m.Trained, now: float) -> list[GroupRecord | StepRecord]:
        counts, lengths = self._counts, self._lengths
        oldest = min(group.oldest_version or 0 for group in self._trained)
        step = StepRecord(
            step=self._version + 1,
            time=now,
            response_tokens=counts["sampled"],
            reward_mean=fmean(self._rewards),
            max_staleness=self._version - oldest,
            logprob_gap=trained.logprob_gap,
            interruptions=counts["interruptions"],
            responses=len(lengths),
            truncated=counts["truncated"],
            failed_groups=counts["failed"],
            loss=trained.loss,
            grad_norm=trained.grad_norm,
            clip_fraction=trained.clip_fraction,
            train_seconds=trained.seconds,
            prompt_mean=counts["prompt"] / len(self._trained),
            response_std=pstdev(lengths),
            moves=counts["moves"],
            filtered_groups=counts["filtered"],
            observed_tokens=sum(lengths) - counts["sampled"],
            turns_mean=counts["turns"] / len(lengths),
            grading_failures=dict(self._faults),
            reward_parts={name: fmean(values) for name, values in self._parts.items()},
            measures=trained.measures,
            skipped_updates=trained.skipped_updates,
            gaps_by_gpu=self._gaps_by_gpu(trained),
        )
        return [*self._trained, step]
