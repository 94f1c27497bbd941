"""The job file: what to train, on what, and how."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from areal_hex.spec.algorithm import Algorithm, Optimizer
from areal_hex.spec.data import Data, sources_typed
from areal_hex.spec.documents import (
    AnyCase,
    Section,
    beside_file,
    override,
    parse_yaml,
    read_mapping,
    validate,
)
from areal_hex.spec.reward import Environment, Located, Reward

Precision = Literal["bf16", "fp16", "fp32"]
BYTES_PER_VALUE: dict[Precision, int] = {"bf16": 2, "fp16": 2, "fp32": 4}
MOST_FILTERED = 0.95
TensorParallel = Literal[1, 2, 4, 8]
# Sampling settings of other systems, and the values at which they do nothing.
NEUTRAL_SAMPLING: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("top_p", "typical_p", "repetition_penalty", "num_beams"), (1,)),
    **dict.fromkeys(("min_p", "frequency_penalty", "presence_penalty", "min_new_tokens"), (0,)),
    "top_k": (-1, 0, 10**8),
    "do_sample": (True,),
    "greedy": (False,),
}


class Batch(Section):
    prompts: int = Field(128, ge=1, le=65_536)
    responses_per_prompt: int = Field(8, ge=1, le=1024)
    minibatches: int = Field(1, ge=1, le=1024)

    @property
    def responses(self) -> int:
        return self.prompts * self.responses_per_prompt

    @model_validator(mode="after")
    def _fills_minibatches(self) -> Self:
        if self.minibatches > self.responses:
            raise ValueError(
                f"{self.prompts} prompts × {self.responses_per_prompt} responses_per_prompt "
                f"= {self.responses} responses cannot fill {self.minibatches} minibatches"
            )
        return self


class Generation(Section):
    max_new_tokens: int = Field(1024, ge=1, le=1_000_000)
    temperature: float = Field(1.0, ge=0.01, le=10)
    interruptible: bool = True
    fp8: bool = False

    @model_validator(mode="before")
    @classmethod
    def _plain_sampling(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        others = {}
        for key, value in given.items():
            if not (neutral := NEUTRAL_SAMPLING.get(str(key).strip().lower())):
                others[key] = value
            elif value not in (None, *neutral):
                raise ValueError(
                    f"with {key} {value}, the trainer's log-probabilities would not be those that "
                    f"tokens were sampled at; remove it or write {json.dumps(neutral[0])}. Only "
                    "temperature is applied on both sides"
                )
        return others


class Evaluation(Section):
    every_steps: int = Field(10, ge=1)
    responses_per_prompt: int = Field(4, ge=1, le=1024)
    pass_mark: float = 1


class Checkpoint(Section):
    every_steps: int = Field(10, ge=1)
    every_minutes: float = Field(30, gt=0)
    keep: int = Field(2, ge=1)


class Lengths(Section):
    """What the planner should expect. It never changes what is trained."""

    prompt_mean: float | None = Field(None, ge=1)
    response_mean: float | None = Field(None, ge=1)
    response_std: float | None = Field(None, ge=0)
    final_response_mean: float | None = Field(None, ge=1)
    filtered_share: float | None = Field(None, ge=0, le=MOST_FILTERED)


class Placement(Section):
    """Choices that the user takes out of the planner's hands."""

    stages: tuple[str, ...] | None = Field(None, min_length=1)
    tp: TensorParallel | tuple[TensorParallel, ...] | None = None
    dp: int | None = Field(None, ge=1)
    cp: TensorParallel | None = None
    ep: int | None = Field(None, ge=1)
    generator_pools: tuple[str, ...] | None = Field(None, min_length=1)
    generator_tp: TensorParallel | None = None

    @model_validator(mode="after")
    def _a_tp_for_each_stage(self) -> Self:
        if isinstance(self.tp, tuple) and (not self.stages or len(self.tp) != len(self.stages)):
            raise ValueError("a list for tp needs `stages`, and one size for each of them")
        return self


class Replanning(Section):
    enabled: bool = True
    every_minutes: float = Field(10, gt=0)


class Timeouts(Section):
    start_seconds: float = Field(7200, ge=1, le=10_000_000)
    stall_seconds: float = Field(1800, ge=1, le=1_000_000)
    idle_seconds: float = Field(600, ge=1, le=10_000_000)
    queue_seconds: float = Field(604_800, ge=1, le=100_000_000)
    silence_seconds: float = Field(120, ge=1, le=1_000_000)
    reward_seconds: float = Field(60, gt=0, le=1_000_000)


class Job(Section):
    model: str = Field(min_length=1)
    data: Data = Field(default_factory=Data)
    reward: Reward = Field(default_factory=lambda: Reward.of("math"))
    environment: Environment | None = None
    steps: int = Field(100, ge=1, le=10_000_000)
    seed: int = Field(0, ge=0, lt=2**32)
    batch: Batch = Field(default_factory=Batch)
    max_staleness: int = Field(4, ge=0, le=1024)
    generation: Generation = Field(default_factory=Generation)
    algorithm: Algorithm = Field(default_factory=Algorithm)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    precision: Annotated[Literal["auto", Precision], AnyCase] = "auto"
    evaluation: Evaluation = Field(default_factory=Evaluation)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    lengths: Lengths = Field(default_factory=Lengths)
    placement: Placement = Field(default_factory=Placement)
    replanning: Replanning = Field(default_factory=Replanning)
    timeouts: Timeouts = Field(default_factory=Timeouts)
    max_restarts: int = Field(3, ge=0, le=1_000_000)
    max_usd: float | None = Field(None, gt=0, le=1e12)

    def reward_of(self, source: int, held_out: bool = False) -> Reward:
        """The reward in force for the rows of one data file."""
        return (self.data.eval if held_out else self.data.train)[source].reward or self.reward

    @property
    def rewards(self) -> list[Reward]:
        """Each reward that is in force for some row, once."""
        own = [source.reward or self.reward for source in (*self.data.train, *self.data.eval)]
        return list(dict.fromkeys(own or [self.reward]))

    @property
    def user_code(self) -> list[tuple[str, Located]]:
        """All that the reward server loads, each with its key."""
        parts: list[tuple[str, Located]] = [("reward", p) for r in self.rewards for p in r.parts]
        return [*parts, ("environment", self.environment)] if self.environment else parts

    @property
    def minibatch_places(self) -> list[range]:
        """Each minibatch's responses, by their place in the order of arrival."""
        size, count = self.batch.responses, self.batch.minibatches
        parts = [range(size * n // count, size * (n + 1) // count) for n in range(count)]
        if not self.algorithm.judges_groups_alone:
            # No gradient can come early, so the first arrivals go where a proximal pass can.
            parts.insert(0, parts.pop())
        return parts

    @field_validator("model")
    @classmethod
    def _folder_or_hub_id(cls, model: str, info: ValidationInfo) -> str:
        path = beside_file(model, info)
        is_path = (
            os.path.exists(path) or model.startswith((".", "/", "~")) or model.endswith(".json")
        )
        return str(path) if is_path else model

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        algorithm, alone = self.algorithm, self.batch.responses_per_prompt == 1
        for clash, comparing, within in (
            (alone and algorithm.judges_groups_alone, "advantages compare", "group"),
            (alone and algorithm.dynamic_sampling, "dynamic sampling compares", "group"),
            (self.batch.responses == 1, "advantages compare", "batch"),
        ):
            if clash:
                raise ValueError(
                    f"{comparing} responses within a {within}, which has only one here; "
                    "raise batch.responses_per_prompt"
                )
        for key, mean, limit_key, limit in (
            ("response_mean", self.lengths.response_mean,
             "generation.max_new_tokens", self.generation.max_new_tokens),
            ("final_response_mean", self.lengths.final_response_mean,
             "generation.max_new_tokens", self.generation.max_new_tokens),
            ("prompt_mean", self.lengths.prompt_mean,
             "data.max_prompt_tokens", self.data.max_prompt_tokens),
        ):  # fmt: skip
            if mean and mean > limit:
                raise ValueError(f"lengths.{key} ({mean:g}) is above {limit_key} ({limit})")
        return self


def _from_here(setting: str) -> str:
    """A path typed after `--set` counts from the current folder, as in any shell command."""
    key, _, value = setting.partition("=")
    located: Any = {"reward": Reward, "environment": Environment}.get(key.strip().lower())
    if located and value != "null":
        written = parse_yaml(value, f"--set {key}") if value[:1] in set("[{\"'") else value
        return f"{key}={validate(located, written, Path(key)).model_dump_json()}"
    if (name := key.strip().lower()) in ("data.train", "data.eval"):
        sources = sources_typed(name.removeprefix("data."), value)
        return f"{key}={json.dumps(sources, ensure_ascii=False)}"
    if name != "model" or not os.path.exists(value):
        return setting
    return f"{key}={json.dumps(str(Path.cwd() / os.path.expanduser(value)), ensure_ascii=False)}"


def make_job(values: dict[str, Any], source: Path, settings: Sequence[str] = ()) -> Job:
    for key, value in values.items():  # so that `--set environment.max_turns=3` adds to it
        inside = any(setting.lower().startswith(f"{key}.".lower()) for setting in settings)
        if inside and str(key).lower() in ("reward", "environment") and isinstance(value, str):
            values[key] = {"use": value}
    return validate(Job, override(values, [_from_here(s) for s in settings]), source)


def load_job(path: Path, settings: Sequence[str] = ()) -> Job:
    return make_job(read_mapping(path), path, settings)
