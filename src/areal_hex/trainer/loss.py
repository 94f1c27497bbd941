"""Each token's loss, for the policy and for the critic. docs/algorithms.md has the formulas."""

import torch
from torch import Tensor

from areal_hex.spec.algorithm import Algorithm
from areal_hex.trainer.packing import Pack


def policy_terms(
    algorithm: Algorithm, pack: Pack, part: slice, logprobs: Tensor, log_ratios: Tensor | None
) -> dict[str, Tensor]:
    """The `loss` of `part` of a pack's targets, without the entropy, and what else is logged.

    The trust region is centred on the proximal policy, the weights just before this step, and
    `correction` is for the older weights that sampled a token. `log_ratios` are whole responses'
    values, to stand in for the tokens' own, which still give the gradient.
    """
    proximal = logprobs.detach() if pack.proximal is None else pack.proximal[part]
    if log_ratios is None:
        ratio = (logprobs - proximal).exp()
    else:
        ratio = (logprobs - logprobs.detach() + log_ratios[part]).exp()
    bounded = ratio.clamp(1 - algorithm.clip, 1 + (algorithm.clip_high or algorithm.clip))
    plain, clipped = ratio * pack.advantage[part], bounded * pack.advantage[part]
    terms = {"clipped": clipped < plain}
    loss = -torch.where(terms["clipped"], clipped, plain)
    if algorithm.kl:
        apart = pack.reference[part] - logprobs
        terms["kl"] = apart.expm1() - apart
        loss = loss + algorithm.kl * terms["kl"]
    correction = (proximal - pack.behaviour[part]).exp()
    if algorithm.importance_cap:
        terms["capped_fraction"] = correction > algorithm.importance_cap
        correction = correction.clamp(max=algorithm.importance_cap)
    return terms | {"loss": pack.weight[part] * correction * loss}


def value_loss(algorithm: Algorithm, pack: Pack, values: Tensor) -> Tensor:
    near = values.clamp(pack.values - algorithm.value_clip, pack.values + algorithm.value_clip)
    return pack.weight * torch.maximum((values - pack.returns) ** 2, (near - pack.returns) ** 2) / 2
