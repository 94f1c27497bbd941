"""What a worker holds: the graders and the environment, each a function of a call."""

import contextlib
import copy
import math
import sys
from collections.abc import Mapping
from typing import Any

import msgspec

from areal_hex.rewards import loading
from areal_hex.rewards.calls import (
    THINK,
    Call,
    Code,
    Failure,
    Observation,
    Outcome,
    Score,
    Setup,
    Traits,
    well_formed,
)
from areal_hex.rewards.forms import OFFERED, Function, Signature, is_async, row_by_name
from areal_hex.rewards.texts import Texts
from areal_hex.spec.cases import cases_of
from areal_hex.spec.errors import InputError, suggestion

MATHS, CODE = "areal_hex.rewards.maths", "areal_hex.rewards.code"
MATHS_PARSER = "latex2sympy2_extended"
AMPLE_SECONDS = 60
MOST_EXTRAS = 64


def _finite(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, str) and math.isfinite(value):
            return float(value)
    return None


class BuiltIn:
    traits, batched, threaded, form = Traits(), False, False, "ours"

    def __init__(self, code: Code, setup: Setup, texts: Texts) -> None:
        self._name, self._texts = code.use, texts
        self._maths: Any = code.use != "code" and loading.import_module(MATHS)
        self._code: Any = code.use != "math" and loading.import_module(CODE)
        # Plain numbers do without the parser, so `score` loads it late if the deadline allows.
        if self._maths and (setup.rows or setup.seconds < AMPLE_SECONDS):
            loading.import_module(MATHS_PARSER)
        # A slow program is a wrong one, so its time must run out before the grader's does.
        self._limits = {"total_seconds": 0.8 * setup.seconds} | code.args
        known = (
            Signature(self._code.score, code.use).named - set(OFFERED["ours"]) if self._code else ()
        )
        for name in set(code.args).difference(known):
            hint = suggestion(name, known) if known else "it takes none"
            raise InputError(f"`{code.use}` has no '{name}' among its args; {hint}")

    def __call__(self, call: Call, *_: Any) -> Any:
        row, response = self._texts.row(call, call.turns[0]), self._texts.said(call.turns[0])
        response = THINK * call.turns[0].reasoning + response  # left open, it holds no answer
        if self._name == "code" or (self._code and cases_of(row.answer, row.columns)):
            return self._code.score(response, row.answer, row.columns, **self._limits)
        if row.answer is None:
            raise ValueError(f"the row has no answer among its columns {list(row.columns)}")
        return self._maths.score(response, row.answer)


class Episodes:
    """The environments that live in this worker."""

    threaded = False

    def __init__(self, code: Code, texts: Texts) -> None:
        self._class, self._args, self._texts = loading.load(code), code.args, texts
        self._signature = Signature(self._class, code.use)
        self._signature.require(["prompt", "answer", "row", *code.args])
        step = getattr(self._class, "step", None)
        if not callable(step) or len(Signature(step, code.use).positional) < 2:
            raise InputError(f"{code.use} must be a class with a method `step(self, response)`")
        self.traits = Traits(waits=is_async(step))
        self.live: dict[tuple[int, int], Any] = {}

    def __call__(self, call: Call, *_: Any) -> Any:
        if not call.turns:
            return getattr(self.live.pop(call.episode, None), "close", lambda: None)()
        if call.turns[0].number == 1:
            given = copy.deepcopy(row_by_name(self._texts.row(call, call.turns[0])) | self._args)
            self.live[call.episode] = self._class(**self._signature.wanted(given))
        return self.live[call.episode].step(self._texts.said(call.turns[0]))


class Loaded:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._texts = setup, Texts(setup)
        self._environments: dict[tuple[int, int], Any] = {}
        self.code: dict[int, Any] = {}
        for number, code in setup.code.items():
            try:
                self.code[number] = self._load(code)
            except InputError as error:
                key = "environment" if code.is_environment else "reward"
                raise InputError(f"{key}: {error}") from None
        if CODE in sys.modules:  # also if the user's file has imported it, for its tool
            sys.modules[CODE].check_isolation()

    def _load(self, code: Code) -> Any:
        if code.is_environment:
            episodes = Episodes(code, self._texts)
            self._environments = episodes.live
            return episodes
        if code.use.isalpha():
            return BuiltIn(code, self._setup, self._texts)
        if code.use.startswith(("http://", "https://")):
            module = loading.import_module("areal_hex.rewards.remote")
            remote = module.Remote(code, self._setup.seconds)
            function = remote.as_slime if code.form == "slime" else remote.as_ours
        else:
            function = loading.load(code)
        return Function(function, code, self._setup, self._texts)

    def run(self, call: Call, logged: dict[str, Any]) -> Any:
        """What the user's code returns, which may have to be awaited."""
        code = self.code[call.code]
        environment = self._environments[call.episode] if code.traits.reads_environment else None
        return code(call, environment, logged)

    def read(self, call: Call, returned: Any, logged: dict[str, Any]) -> list[Outcome]:
        grader, code = self.code[call.code], self._setup.code[call.code]
        if code.is_environment:
            if call.turns and not isinstance(returned, str | None):
                raise TypeError(f"`step` returned {returned!r:.80}, not text or None")
            return [Observation(well_formed(returned) if isinstance(returned, str) else None)]
        if not grader.batched:
            returned = [returned]
        elif not hasattr(returned, "__len__") or len(returned) != len(call.turns):
            raise TypeError(f"it returned {returned!r:.80}, not a list of {len(call.turns)}")
        return [self._score(one, code.key, logged, grader.form == "trl") for one in returned]

    def _score(self, given: Any, key: str | None, extras: dict[str, Any], skips: bool) -> Outcome:
        if given is None and skips:
            return Score(None)
        if isinstance(given, Mapping):
            key = key or next((name for name in ("score", "reward") if name in given), "score")
            if key not in given:
                raise KeyError(f"no '{key}' in {given!r:.80}; name the reward's entry with `key`")
            given, extras = given[key], extras | {k: v for k, v in given.items() if k != key}
        if (value := _finite(given)) is None:
            return Failure("not_finite", f"the reward is {given!r:.80}, not a finite number")
        numbers = [(str(k), n) for k, v in extras.items() if (n := _finite(v)) is not None]
        return Score(value, dict(numbers[:MOST_EXTRAS]))


if __name__ == "__main__":  # `launch` runs this with the reward server's interpreter, as a check
    try:
        Loaded(msgspec.json.decode(sys.stdin.buffer.read(), type=Setup))
    except InputError as error:
        sys.exit(" ".join(str(error).split()))
