"""Log-probabilities of response tokens, a chunk of logits at a time."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from areal_hex.spec.plan import LOGIT_CHUNK_TOKENS
from areal_hex.trainer.fused import add_weight_gradient, own_rows

ALIGNMENT = 8  # of a matrix's rows, in values, for a GPU's fastest 16-bit kernels


@torch.no_grad()
def response_logprobs(
    hidden: Tensor,
    head: Any,
    targets: Tensor,
    temperature: float,
    tp: dist.ProcessGroup,
    loss_slope: Callable[[Tensor, slice], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The log-probability of each target, and the gradient of the loss by `hidden`.

    `head` is this rank's rows of the output matrix. `loss_slope` gives a chunk's derivative of the
    loss by its log-probabilities. With it, the backward pass through the head happens here, into
    `head.main_grad`, so logits are neither kept nor computed twice.
    """
    logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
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
        # By the logits, a log-probability's slope is (odds - total * one-hot) times a factor for
        # the token. That goes on the small operands, which spares a pass over the large one.
        factor = (loss_slope(logprobs[chunk], chunk) / total / -temperature)[:, None]
        logits.copy_(odds.scatter_add_(0, rows[:, chunk], -total * ours[:, chunk]))
        hidden_grad[chunk] = reduced(logits.t() @ head) * factor
        add_weight_gradient((states * factor).to(states.dtype), logits.t(), head.main_grad)
    return logprobs, hidden_grad
