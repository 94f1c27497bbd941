"""What the reward server and its workers say to each other, in frames that start with a length."""

from typing import Any

import msgspec
from msgspec import Struct

LENGTH_BYTES = 8
THINK = "<think>"


class Code(Struct):
    """A reward's part or the environment, with the keys of the job file."""

    use: str
    folder: str | None = None
    form: str | None = None
    group: bool | None = None
    key: str | None = None
    args: dict[str, Any] = {}
    token_variable: str | None = None
    concurrency: int | None = None
    is_environment: bool = False


class Setup(Struct):
    """`rows` are the folders of the training rows and the held-out ones."""

    code: dict[int, Code]
    seconds: float
    steps: int = 1
    model: str | None = None
    rows: list[str] = []
    sources: dict[str, bytes] = {}


class Given(Struct):
    """What `score` has in place of a run: the row as JSON, its prompt's tokens, and text."""

    row: bytes
    prompt: bytes | None
    response: str


class Turn(Struct):
    """What the model wrote. With `reasoning`, the prompt had opened a block of it."""

    tokens: bytes | None
    truncated: bool = False
    number: int = 1
    given: Given | None = None
    reasoning: bool = False


class Call(Struct):
    """A run's rows go by number, as workers map their file. With no turn, an episode is closed."""

    code: int
    row: int
    turns: list[Turn]
    held_out: bool = False
    episode: tuple[int, int] = (0, 0)
    step: int = 0


class Score(Struct, tag=True):
    """No value means that the part does not apply to this row."""

    value: float | None
    parts: dict[str, float] = {}


class Failure(Struct, tag=True):
    """`kind` is a `GradingFault`."""

    kind: str
    reason: str


class Observation(Struct, tag=True):
    text: str | None


Outcome = Score | Failure | Observation


class Traits(Struct):
    waits: bool = False
    group: bool = False
    separable: bool = False  # it takes a group, and also any one of its responses
    reads_environment: bool = False


class Ready(Struct, tag=True):
    traits: dict[int, Traits] = {}
    refusal: str | None = None
    sources: dict[str, bytes] = {}


class Waiting(Struct, tag=True):
    """The latest call waits for I/O, so the worker can take another."""


class Done(Struct, tag=True):
    number: int
    outcomes: list[Outcome]


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


def timed_out(seconds: float) -> Failure:
    return Failure("timeout", f"no answer within {seconds:g} s (timeouts.reward_seconds)")


def well_formed(text: str) -> str:
    """Half of a surrogate pair can be neither sent nor tokenised."""
    return text.encode(errors="replace").decode()


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(LENGTH_BYTES) + body
