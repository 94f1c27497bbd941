"""Which generator's log-probabilities are further from the trainer's than rounding explains."""

from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from statistics import fmean

from areal_hex.spec.errors import RunError
from areal_hex.spec.plan import Plan
from areal_hex.wire.messages import Gaps

# Mean differences, several times what docs/checkpoints.md lists for a healthy generator.
LIMITS = {"fp32": 0.01, "fp16": 0.05, "bf16": 0.15}
FP8_LIMIT, FOR_EXPERTS = 0.3, 2
STANDS_OUT = 3  # times another's gap
WINDOW_TOKENS, WINDOWS, RECENT_STEPS = 128, 4, 20
# Of two like generators, each wins as often as it loses. Even if every pair had a winner, a
# score would climb from 0 to MOST_SCORE only once in 10^9 tries.
WON, DRAWN, LOST, MOST_SCORE = 1, -0.25, -4, 32
FEWEST_SHARED_TOKENS = 8


def limit_of(plan: Plan) -> float:
    limit = FP8_LIMIT if plan.job.generation.fp8 else LIMITS[plan.precision]
    return limit * (FOR_EXPERTS if plan.shape.num_experts else 1)


class _Fresh:
    """A generator's gaps on the trainer's own version. No two windows share a group."""

    def __init__(self) -> None:
        self.windows: deque[float] = deque(maxlen=WINDOWS)
        self.step, self._sum, self._tokens = 0, 0.0, 0

    def add(self, total: float, tokens: int, step: int) -> None:
        self._sum, self._tokens = self._sum + total, self._tokens + tokens
        if self._tokens >= WINDOW_TOKENS:
            self.windows.append(self._sum / self._tokens)
            self.step, self._sum, self._tokens = step, 0.0, 0


class GapWatch:
    """Fresh tokens are held against `limit`. Stale ones also differ by what was learnt since, so
    they are held against another generator's, of the same ages and in the same batch."""

    def __init__(self, limit: float, fp8: bool) -> None:
        self._limit, self._fp8 = limit, fp8
        self._fresh: defaultdict[str, _Fresh] = defaultdict(_Fresh)
        self._scores: defaultdict[str, float] = defaultdict(float)

    def forget(self, name: str) -> None:
        self._fresh.pop(name, None)
        self._scores.pop(name, None)

    def note(
        self, gaps: Sequence[Gaps], makers: Sequence[str], pool: Collection[str], step: int
    ) -> dict[str, str]:
        """The generators to dismiss, with causes. Raises if the fault is no one generator's."""
        groups = [(name, gap) for name, gap in zip(makers, gaps, strict=False) if name in pool]
        for name, gap in groups:
            self._fresh[name].add(*gap.get(0, (0, 0)), step)
        return self._judge_stale(groups, step) | self._judge_fresh(len(pool), step)

    def _judge_fresh(self, generators: int, step: int) -> dict[str, str]:
        recent = {n: f.windows for n, f in self._fresh.items() if step - f.step < RECENT_STEPS}
        levels = {name: fmean(windows) for name, windows in recent.items() if windows}
        off = [n for n, w in recent.items() if len(w) == WINDOWS and min(w) > self._limit]
        if not off:
            return {}
        if (best := min(levels.values())) > self._limit and 2 * len(off) > generators:
            fix = "generation.fp8=false" if self._fp8 else "another precision, or another engine"
            raise RunError(
                f"logprob_gap reached {best:.3g} by step {step}, above {self._limit:g}, and no "
                f"generator does better; `resume` with {'--set ' * self._fp8}{fix}"
            )
        return {
            name: f"its log-probabilities are {levels[name]:.3g} from the trainer's by step "
            f"{step}, where another's are {best:.2g} and its precision explains {self._limit:g}"
            for name in off
            if best <= self._limit and levels[name] > STANDS_OUT * best
        }

    def _stands_out(self, gap: float, other: float) -> bool:
        return gap > self._limit + STANDS_OUT * other

    def _judge_stale(self, groups: list[tuple[str, Gaps]], step: int) -> dict[str, str]:
        """Each group meets at most one other, so that one odd prompt counts once."""
        unpaired: defaultdict[int, list[tuple[str, Gaps]]] = defaultdict(list)
        pairs = []
        for name, gap in groups:
            waiting = unpaired[max(gap, key=lambda age: gap[age][1], default=-1)]
            if waiting and waiting[-1][0] != name:
                pairs.append((waiting.pop(), (name, gap)))
            else:
                waiting.append((name, gap))
        found = {}
        for (one, its), (other, theirs) in pairs:
            shared = {age: min(its[age][1], theirs[age][1]) for age in its if age in theirs}
            if sum(shared.values()) < FEWEST_SHARED_TOKENS:
                continue
            first, second = (
                fmean([gap[age][0] / gap[age][1] for age in shared], list(shared.values()))
                for gap in (its, theirs)
            )
            for name, own, beside in ((one, first, second), (other, second, first)):
                won, lost = self._stands_out(own, beside), self._stands_out(beside, own)
                score = self._scores[name] + (WON if won else LOST if lost else DRAWN)
                self._scores[name] = max(score, 0)
                if score >= MOST_SCORE:
                    found[name] = (
                        f"its log-probabilities kept straying further from the trainer's than "
                        f"others' of the same age: {own:.3g} against {beside:.2g} in step {step}"
                    )
        return found
