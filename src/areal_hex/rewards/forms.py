"""Calling a reward function as the system that it was written for would."""

import copy
import inspect
import sys
from argparse import Namespace
from collections.abc import Callable, Collection
from inspect import Parameter
from types import SimpleNamespace
from typing import Any

from areal_hex.rewards.calls import Call, Code, Setup, Traits
from areal_hex.rewards.loading import Sample
from areal_hex.rewards.texts import Texts
from areal_hex.spec.errors import InputError
from areal_hex.spec.prompts import Row

OFFERED = {
    "ours": ("prompt", "response", "answer", "row", "environment"),
    "verl": ("data_source", "solution_str", "ground_truth", "extra_info"),
}
BY_POSITION = {"areal": 4, "slime": 2}


class Signature:
    def __init__(self, function: Callable[..., Any], use: str) -> None:
        try:
            self._all = list(inspect.signature(function).parameters.values())
        except ValueError:
            raise InputError(f"{use} has no signature; wrap it in a function") from None
        self._use, kinds = use, {parameter.kind for parameter in self._all}
        self.any_keyword = Parameter.VAR_KEYWORD in kinds
        self.any_number = Parameter.VAR_POSITIONAL in kinds
        self.positional = [p.name for p in self._all if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.named = {
            p.name for p in self._all if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        }

    def require(self, offered: Collection[str], advice: str = "") -> None:
        for p in self._all:
            needed = p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            if needed and not (p.name in offered and p.name in self.named):
                raise InputError(
                    f"{self._use} asks for '{p.name}', but gets only {', '.join(offered)}, "
                    f"by name{advice}"
                )

    def wanted(self, offered: dict[str, Any], by_position: int = 0) -> dict[str, Any]:
        return {
            name: value
            for name, value in offered.items()
            if (self.any_keyword or name in self.named)
            and name not in self.positional[:by_position]
        }


def _form_of(signature: Signature, use: str) -> str:
    names, first = signature.named, signature.positional
    if first[1:] and (first[0] == "args" or first[1] in ("sample", "samples")):
        return "slime"
    if names & {"solution_str", "solution_strs"}:
        return "verl"
    if "response" in names and not names & {"prompt_ids", "completions"}:
        return "ours"
    if "prompt_ids" in first[2:3] or first[:2] == ["prompt", "completions"]:
        return "areal"
    if names & {"prompts", "completions", "completion_ids"}:
        return "trl"
    if (
        len(first) >= 4
        and signature.any_keyword
        and not set(first[:4]) & {"answer", "row", "ground_truth"}
    ):
        return "areal"
    if names & set(OFFERED["verl"]) or (not names and use.endswith("compute_score")):
        return "verl"
    if signature.any_number and not names:
        raise InputError(f"{use} names no parameter; say whose it is with `form`")
    return "ours"


def is_async(function: Any) -> bool:
    candidates = function, inspect.unwrap(function), type(function).__call__
    return any(map(inspect.iscoroutinefunction, candidates))


def row_by_name(row: Row) -> dict[str, Any]:
    return {"prompt": row.prompt, "answer": row.answer, "row": row.columns}


class _Arguments(Namespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"args.{name} is not set; add it to the reward's `args`")


class Function:
    """A call gives what the function returns, which is a list if `batched`."""

    def __init__(self, function: Any, code: Code, setup: Setup, texts: Texts) -> None:
        self._function, self._code, self._setup, self._texts = function, code, setup, texts
        self._signature = signature = Signature(function, code.use)
        self.form = form = code.form or _form_of(signature, code.use)
        in_episodes = any(other.is_environment for other in setup.code.values())
        # verl's batch manager gives a list under the plural of each name.
        self._s = "s" * (form == "verl" and "solution_strs" in signature.named)
        if form in OFFERED:
            offered = [n + self._s for n in OFFERED[form] if n != "environment" or in_episodes]
            advice = ". Give others in `args`, or say whose function it is with `form`"
            signature.require([*offered, *code.args], advice)
        if len(signature.positional) < BY_POSITION.get(form, 0) and not signature.any_number:
            raise InputError(f"{code.use} must take {BY_POSITION[form]} arguments, as {form} gives")
        separable = form == "trl" or bool(self._s)
        if code.group and not separable and form != "slime":
            raise InputError(f"{code.use} takes one response at a time; remove `group`")
        plural = form == "slime" and signature.positional[1:2] in (["samples"], ["group"])
        group = separable or plural if code.group is None else code.group
        self.batched = group or separable
        self.traits = Traits(
            waits=is_async(function) or bool(code.concurrency),
            group=group,
            separable=separable,
            reads_environment=in_episodes and form == "ours" and "environment" in signature.named,
        )
        self.threaded = bool(code.concurrency) and not is_async(function)
        self._as_chat = False

    def __call__(self, call: Call, environment: Any, logged: dict[str, Any]) -> Any:
        rows = [copy.deepcopy(self._texts.row(call, turn)) for turn in call.turns]  # it may write
        match self.form:
            case "verl":
                return self._verl(call, rows)
            case "areal":
                return self._areal(call, rows[0])
            case "trl":
                return self._trl(call, rows, logged)
            case "slime":
                return self._slime(call, rows)
        given = row_by_name(rows[0]) | {"response": self._texts.said(call.turns[0])}
        return self._call(given | ({"environment": environment} if environment is not None else {}))

    def _call(self, named: dict[str, Any], *positional: Any) -> Any:
        wanted = self._signature.wanted(named | self._code.args, len(positional))
        return self._function(*positional, **wanted)

    def _verl(self, call: Call, rows: list[Row]) -> Any:
        samples = []
        for turn, (_, answer, columns, _) in zip(call.turns, rows, strict=True):
            graded, extra = columns.get("reward_model"), columns.get("extra_info") or {}
            if isinstance(extra, dict):
                extra |= {"num_turns": 2 * turn.number, "rollout_reward_scores": {}}
            truth = graded.get("ground_truth", answer) if isinstance(graded, dict) else answer
            samples.append((columns.get("data_source"), self._texts.bare(turn), truth, extra))
        values = map(list, zip(*samples, strict=True)) if self._s else samples[0]
        return self._call({n + self._s: v for n, v in zip(OFFERED["verl"], values, strict=True)})

    def _areal(self, call: Call, row: Row) -> Any:
        texts, turn = self._texts, call.turns[0]
        asked, ids = texts.prompt_ids(call), texts.ids(turn.tokens)
        plain = row.prompt
        if not isinstance(plain, str):
            plain = "\n".join(str(message["content"]) for message in plain)
        positional = (
            texts.whole(asked, plain),
            texts.whole(ids, turn.given and turn.given.response),
            asked,
            ids,
        )
        return self._call({"answer": row.answer} | row.columns, *positional)

    def _trl(self, call: Call, rows: list[Row], logged: dict[str, Any]) -> Any:
        prompt, said = rows[0].prompt, [self._texts.bare(turn) for turn in call.turns]
        if self._as_chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        as_text = isinstance(prompt, str)
        tables = [{"solution": row.answer, "answer": row.answer} | row.columns for row in rows]
        names = set().union(*tables) - {"prompt", "completion"}
        given: dict[str, Any] = {name: [table.get(name) for table in tables] for name in names}
        given |= {
            "prompts": [prompt] * len(rows),
            "completions": said
            if as_text
            else [[{"role": "assistant", "content": s}] for s in said],
            "completion_ids": [self._texts.ids(turn.tokens) for turn in call.turns],
        }
        state = SimpleNamespace(global_step=call.step, max_steps=self._setup.steps)
        hooks = {"log_metric": logged.__setitem__, "log_extra": lambda *_, **__: None}
        try:
            return self._call(given | hooks | {"trainer_state": state})
        except TypeError as error:
            if not as_text or "string indices" not in str(error):
                raise
        # It was written for messages, which its own script made of the same text.
        self._as_chat = True
        return self._trl(call, rows, logged)

    def _slime(self, call: Call, rows: list[Row]) -> Any:
        kind = getattr(sys.modules.get("slime.utils.types"), "Sample", Sample)
        texts, samples, status = self._texts, [], kind.Status
        asked = texts.prompt_ids(call)
        for index, (turn, row) in enumerate(zip(call.turns, rows, strict=True)):
            ids = texts.ids(turn.tokens)
            sample = kind(
                index=index,
                group_index=call.episode[0],
                prompt=texts.whole(asked, row.prompt),
                response=texts.whole(ids, turn.given and turn.given.response),
                label=row.columns.get("label", row.answer),
                metadata=row.columns.get("metadata") or {},
                status=status.TRUNCATED if turn.truncated else status.COMPLETED,
                tokens=ids if turn.tokens is None else asked + ids,
                reward=None,
            )
            if turn.tokens is not None:
                sample.response_length = len(ids)
            samples.append(sample)
        known = {"hf_checkpoint": self._setup.model, "reward_key": self._code.key}
        arguments = _Arguments(**known | self._code.args)
        return self._function(arguments, samples if self.batched else samples[0])
