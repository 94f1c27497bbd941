"""How often an algorithm sends a token through the policy, the critic and the reference model."""

from typing import NamedTuple

from areal_hex.spec.algorithm import Algorithm

GRADIENT_PASSES = 3  # forward and backward


class Passes(NamedTuple):
    """The critic and the reference have the policy's layers. The critic has no output head."""

    gradients: float = 0
    """Forward and backward."""
    forwards: float = 0
    head_gradients: float = 0
    head_forwards: float = 0
    softmaxes: float = 0

    def plus(self, other: "Passes") -> "Passes":
        return Passes(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))

    @property
    def as_forwards(self) -> float:
        return self.forwards + GRADIENT_PASSES * self.gradients


def ahead(algorithm: Algorithm, later: float) -> Passes:
    """Before any update: values, the reference, and the proximal pass of `later` minibatches.

    `later` is the share of tokens that are not in a step's first minibatch.
    """
    with_head = later + algorithm.needs_reference
    return Passes(forwards=with_head + algorithm.critic, head_forwards=with_head)


def learning(algorithm: Algorithm, later: float) -> Passes:
    """A sequence's ratio needs all its log-probabilities before the first slope."""
    return Passes(
        gradients=1 + algorithm.critic,
        head_gradients=1,
        head_forwards=later * (algorithm.ratio == "sequence"),
        softmaxes=algorithm.entropy > 0,
    )


def other_models(algorithm: Algorithm) -> str:
    """Those beside the policy, in words."""
    names = ["a critic"] * algorithm.critic + ["a reference model"] * algorithm.needs_reference
    return " and ".join(names)
