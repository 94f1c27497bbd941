"""A prompt's responses, from their first token to their rewards."""

from dataclasses import dataclass, field

from areal_hex.wire import messages as m


@dataclass
class Group:
    row: int
    epoch: int
    prompt: bytes
    size: int
    birth: int
    deadline: int
    held_out: bool = False
    replica: str = ""
    """Empty once that generator is gone."""
    open: dict[int, list[m.Response]] = field(default_factory=dict)
    """The responses that `replica` works on: each as it came, and the parts reported since."""
    first_pass: dict[int, float] = field(default_factory=dict)
    destination: str | None = None
    recalled: dict[int, m.Response] = field(default_factory=dict)
    moves: int = 0
    responses: dict[int, m.Response] = field(default_factory=dict)
    grades: dict[int, m.Graded] = field(default_factory=dict)
    failures: list[m.GradingFailed] = field(default_factory=list)

    @property
    def judged(self) -> bool:
        return len(self.grades) + len(self.failures) == self.size

    @property
    def rewards(self) -> list[float]:
        return [self.grades[index].reward for index in sorted(self.grades)]

    @property
    def oldest_version(self) -> int:
        return min(response.oldest_version for response in self.responses.values())
