"""Log-probabilities and entropies of response tokens, a chunk of logits at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from areal_hex.spec.plan import LOGIT_CHUNK_TOKENS
from areal_hex.trainer.fused import add_weight_gradient, own_rows

ALIGNMENT = 8  # of a matrix's rows, in values, for a GPU's fastest 16-bit kernels
BLOCKS = 32  # the entropy takes the vocabulary in this many, so it needs no second set of logits


class Scores(NamedTuple):
    logprobs: Tensor
    entropies: Tensor
    hidden_grad: Tensor


def _times_log(odds: Tensor) -> Tensor:
    return odds.clamp(min=torch.finfo(odds.dtype).tiny).log_().mul_(odds)


@torch.no_grad()
def score_tokens(
    hidden: Tensor,
    head: Any,
    targets: Tensor,
    temperature: float,
    tp: dist.ProcessGroup,
    loss_slope: Callable[[Tensor, slice], Tensor] | None = None,
    entropy_slope: Tensor | None = None,
) -> Scores:
    """The log-probability of each target, and the gradient of the loss by `hidden`.

    `head` is this rank's rows of the output matrix. `loss_slope` gives a chunk's derivative of the
    loss by its log-probabilities. With it, the backward pass through the head happens here, into
    `head.main_grad`, so logits are neither kept nor computed twice. Entropies are found only with
    `entropy_slope`, the derivative of the loss by each.
    """
    logprobs, entropies = hidden.new_zeros(2, len(hidden), dtype=torch.float32)
    hidden_grad = torch.zeros_like(hidden)
    rows, ours = own_rows(targets[None], head, tp.rank())
    # A column for each token: rows as long as a vocabulary thrash a CPU's cache.
    width = min(len(hidden) + -len(hidden) % ALIGNMENT, LOGIT_CHUNK_TOKENS)
    narrow = hidden.new_empty(len(head), width)
    wide = (
        narrow if narrow.dtype == torch.float32 else torch.empty_like(narrow, dtype=torch.float32)
    )

    def reduced(tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        if tp.size() > 1:
            dist.all_reduce(tensor, op, tp)
        return tensor

    for start in range(0, len(hidden), LOGIT_CHUNK_TOKENS):
        chunk = slice(start, start + LOGIT_CHUNK_TOKENS)
        states = hidden[chunk]
        logits, odds = narrow[:, : len(states)], wide[:, : len(states)]
        torch.mm(head, states.t(), out=logits)
        top = reduced(logits.amax(0).float(), dist.ReduceOp.MAX)
        torch.add(top / -temperature, logits, alpha=1 / temperature, out=odds)
        picked = (odds.gather(0, rows[:, chunk]) * ours[:, chunk])[0]
        picked, total = reduced(torch.stack([picked, odds.exp_().sum(0)]))
        logprobs[chunk] = picked - total.log()
        if loss_slope is None:
            continue
        # By the logits, the loss's slope is (odds - total * one-hot) times a factor for the token.
        factor = loss_slope(logprobs[chunk], chunk) / total / -temperature
        one_hot = -total * ours[:, chunk]
        if entropy_slope is not None:
            mean = reduced(torch.stack([_times_log(x).sum(0) for x in odds.chunk(BLOCKS)]).sum(0))
            entropies[chunk] = total.log() - mean.div_(total)
            by_entropy = entropy_slope[chunk] / total / temperature
            for block in odds.chunk(BLOCKS):
                terms = _times_log(block)
                block.mul_(factor + by_entropy * mean).addcmul_(terms, by_entropy, value=-1)
        elif narrow.dtype == torch.float16:  # `total` can be past its range, and `factor` below it
            odds.mul_(factor)
        if entropy_slope is not None or narrow.dtype == torch.float16:
            one_hot, factor = one_hot * factor, torch.ones_like(factor)
        # Otherwise the factor goes on the small operands, which spares a pass over the large one.
        logits.copy_(odds.scatter_add_(0, rows[:, chunk], one_hot))
        hidden_grad[chunk] = reduced(logits.t() @ head) * factor[:, None]
        add_weight_gradient((states * factor[:, None]).to(states.dtype), logits.t(), head.main_grad)
    return Scores(logprobs, entropies, hidden_grad)
