"""A job's `algorithm` and `optimizer` sections."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from areal_hex.spec.documents import AnyCase, Section
from areal_hex.spec.errors import suggestion

Beta = Annotated[float, Field(ge=0, lt=1)]
Advantages = Literal["batch", "group", "centred", "leave_one_out", "gae"]
Average = Literal["token_mean", "response_mean", "response_sum", "fixed_length"]

PRESETS: dict[str, dict[str, Any]] = {
    "areal": {},
    "grpo": {"advantages": "group", "average": "response_mean"},
    "dr_grpo": {"advantages": "centred", "average": "fixed_length"},
    "rloo": {"advantages": "leave_one_out", "average": "response_sum"},
    "dapo": {
        "advantages": "group",
        "clip_high": 0.28,
        "dynamic_sampling": True,
        "overlong_penalty": 0.5,  # the paper's 1 goes with rewards of ±1, twice as far apart
    },
    "gspo": {
        "advantages": "group",
        "average": "response_mean",
        "ratio": "sequence",
        "clip": 3e-4,
        "clip_high": 4e-4,
    },
    "ppo": {"advantages": "gae"},
}


class Algorithm(Section):
    """A preset's name, or keys. Those that are given win over the preset's."""

    preset: str = "areal"
    advantages: Annotated[Advantages, AnyCase] = "batch"
    average: Annotated[Average, AnyCase] = "token_mean"
    ratio: Annotated[Literal["token", "sequence"], AnyCase] = "token"
    clip: float = Field(0.2, gt=0, lt=1)
    clip_high: float | None = Field(None, gt=0)
    importance_cap: float | None = Field(None, ge=1)
    kl: float = Field(0, ge=0)
    entropy: float = Field(0, ge=0)
    gamma: float = Field(1, gt=0, le=1)
    gae_lambda: float = Field(1, ge=0, le=1)
    value_clip: float = Field(0.5, gt=0)
    dynamic_sampling: bool = False
    overlong_penalty: float = Field(0, ge=0)
    overlong_share: float = Field(0.2, gt=0, le=1)

    @model_validator(mode="before")
    @classmethod
    def _with_preset(cls, given: Any) -> Any:
        values = cls._known_keys({"preset": given} if isinstance(given, str) else given)  # type: ignore[operator]
        if not isinstance(values, dict):
            return values
        written = str(values.get("preset", "areal"))
        name = "_".join(written.lower().replace(".", " ").replace("-", " ").split())
        if name not in PRESETS:
            raise ValueError(f"unknown preset '{written}'; {suggestion(name, PRESETS)}")
        return PRESETS[name] | values | {"preset": name}

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        for key in () if self.critic else ("gamma", "gae_lambda", "value_clip"):
            if getattr(self, key) != Algorithm.model_fields[key].default:
                raise ValueError(f"{key} has no effect without a critic; write `preset: ppo`")
        return self

    def as_written(self) -> dict[str, Any]:
        """The preset and what departs from it, so that another preset can take its place."""
        usual = Algorithm.model_validate(self.preset)
        return {k: v for k, v in self if k == "preset" or v != getattr(usual, k)}

    @property
    def critic(self) -> bool:
        return self.advantages == "gae"

    @property
    def needs_reference(self) -> bool:
        return self.kl > 0

    @property
    def judges_groups_alone(self) -> bool:
        """Whether a group's gradient can be taken before the rest of its batch is known."""
        return self.advantages not in ("batch", "gae")


class Optimizer(Section):
    lr: float = Field(1e-6, ge=0, le=1)
    critic_lr: float = Field(1e-5, ge=0, le=1)
    schedule: Annotated[Literal["constant", "linear", "cosine"], AnyCase] = "constant"
    warmup_steps: int = Field(0, ge=0)
    final_lr_share: float = Field(0, ge=0, le=1)
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    eps: float = Field(1e-5, gt=0)
    weight_decay: float = Field(0.05, ge=0)
    grad_clip: float = Field(1.0, gt=0)

    def lr_share(self, done: int, steps: int) -> float:
        """The share of the learning rates in force once `done` of a run's `steps` are taken."""
        if done < self.warmup_steps:
            return (done + 1) / self.warmup_steps
        if self.schedule == "constant":
            return 1
        passed = min((done - self.warmup_steps) / max(steps - self.warmup_steps, 1), 1)
        left = 1 - passed if self.schedule == "linear" else (1 + math.cos(math.pi * passed)) / 2
        return self.final_lr_share + (1 - self.final_lr_share) * left
