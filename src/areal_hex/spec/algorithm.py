"""A job's `algorithm` and `optimizer` sections."""

from typing import Annotated, Literal

from pydantic import Field

from areal_hex.spec.documents import AnyCase, Section

Beta = Annotated[float, Field(ge=0, lt=1)]


class Algorithm(Section):
    clip: float = Field(0.2, gt=0, lt=1)
    advantages: Annotated[Literal["batch", "group"], AnyCase] = "batch"
    critic: bool = False
    kl: float = Field(0, ge=0)
    dynamic_sampling: bool = False
    overlong_penalty: float = Field(0, ge=0)
    overlong_share: float = Field(0.2, gt=0, le=1)

    @property
    def needs_reference(self) -> bool:
        return self.kl > 0

    @property
    def judges_groups_alone(self) -> bool:
        """Whether a group's gradient can be taken before the rest of its batch is known."""
        return self.advantages == "group"


class Optimizer(Section):
    lr: float = Field(1e-6, ge=0, le=1)
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    eps: float = Field(1e-5, gt=0)
    weight_decay: float = Field(0.05, ge=0)
    grad_clip: float = Field(1.0, gt=0)
