"""Everything that roles say to each other. Tokens are int32 buffers, log-probabilities float32."""

import itertools

from msgspec import Struct

from areal_hex.spec.records import GradingFault

CONTROLLER, TRAINER, REWARD = "controller", "trainer", "reward"
PULSE_SECONDS = 1  # between a generator's reports of its tokens
OBSERVED = -1  # in place of a version, for tokens that the environment wrote


def generator_name(index: int) -> str:
    return f"generator-{index}"


class Response(Struct):
    """`spans` are (version, count) runs over the tokens: which weights sampled which."""

    tokens: bytes
    logprobs: bytes
    spans: list[tuple[int, int]]
    truncated: bool
    unfinished: bool = False

    @property
    def length(self) -> int:
        return len(self.tokens) // 4

    @property
    def sampled(self) -> int:
        """How many of the tokens the model wrote."""
        return sum(count for version, count in self.spans if version != OBSERVED)

    @property
    def oldest_version(self) -> int:
        return min(version for version, _ in self.spans if version != OBSERVED)

    def after(self, observed: bytes) -> "Response":
        """With the environment's reply, ready for the next turn."""
        spans = [(OBSERVED, len(observed) // 4)]
        return joined([self, Response(observed, bytes(len(observed)), spans, truncated=False)])


def joined(parts: list[Response]) -> Response:
    """An unfinished response from its parts, in order."""
    every = (span for part in parts for span in part.spans)
    runs = itertools.groupby(every, key=lambda span: span[0])
    return Response(
        b"".join(part.tokens for part in parts),
        b"".join(part.logprobs for part in parts),
        [(version, sum(count for _, count in run)) for version, run in runs],
        truncated=False,
        unfinished=True,
    )


NOT_BEGUN = Response(b"", b"", [], truncated=False, unfinished=True)


class _Message(Struct, tag=True):
    pass


class Hello(_Message):
    """A role is ready for work, and knows of none from before. A generator adds its plan's JSON."""

    generator: str = ""


class Gone(_Message):
    """The controller's own socket says so, once a role's connection has closed."""


class Pulse(_Message):
    """A role is there, at work or not. A generator adds its new tokens, by group and index."""

    parts: list[tuple[int, int, Response]] = []


class Alive(_Message):
    """From the controller: it is still there. From a role: its work is moving."""


class Generate(_Message):
    """Carry on these responses, by their index. Earlier deadlines go first in any queue."""

    group: int
    prompt: bytes
    deadline: int
    begun: dict[int, Response]


class Recall(_Message):
    """Hand in a group's responses at once, as `unfinished`. One may have no token yet."""

    group: int


class Generated(_Message):
    group: int
    index: int
    response: Response


class Grade(_Message):
    """A response so far, with all its turns. A `held_out` row is one of `data.eval`."""

    group: int
    index: int
    row: int
    tokens: bytes
    truncated: bool = False
    held_out: bool = False
    step: int = 0  # how many are done
    observed: list[tuple[int, int]] = []  # where each observation starts and ends, in tokens


class Observed(_Message):
    """In place of a reward: the environment's reply, after which the response carries on."""

    group: int
    index: int
    tokens: bytes


class Graded(_Message):
    group: int
    index: int
    reward: float
    parts: dict[str, float] = {}
    busy_seconds: float = 0  # of all reward workers, since the reward before


class GradingFailed(_Message):
    group: int
    index: int
    reason: str
    kind: GradingFault = "crash"


class Group(_Message):
    """One prompt of the next batch."""

    prompt: bytes
    responses: list[Response]
    rewards: list[float]


class Prepare(_Message):
    """The groups so far are in the next batch. Do the work that does not depend on the rest."""

    version: int


class Prepared(_Message):
    pass


class Train(_Message):
    """Take a step on the groups sent since the last one, which turns `version` into the next."""

    version: int


Gaps = dict[int, tuple[float, int]]
"""By tokens' age: how far their log-probabilities are from the trainer's in all, and how many."""


class Trained(_Message):
    loss: float
    grad_norm: float
    clip_fraction: float
    logprob_gap: float | None
    seconds: float
    gaps: list[Gaps] = []  # for each group, in the order sent
    skipped_updates: int = 0
    measures: dict[str, float] = {}  # whatever else the algorithm has to log


class Sync(_Message):
    """To the trainer and every generator at once: pass this version of the weights."""

    version: int


class Synced(_Message):
    """Version 0 is announced twice: as read from the model's folder, and once `verified`."""

    version: int
    swap_seconds: float = 0
    link_gb_per_s: float = 0
    verified: bool = True


class Save(_Message):
    version: int


class Saved(_Message):
    failure: str | None = None


class Export(_Message):
    pass


class Exported(_Message):
    pass


Message = (
    Hello | Gone | Pulse | Alive
    | Generate | Recall | Generated
    | Grade | Observed | Graded | GradingFailed
    | Group | Prepare | Prepared | Train | Trained
    | Sync | Synced
    | Save | Saved
    | Export | Exported
)  # fmt: skip

# Tokens, and the orders that must stay behind them.
BulkMessage = Pulse | Generate | Recall | Generated | Grade | Group | Prepare | Train
