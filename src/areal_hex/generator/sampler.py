"""Draws tokens from their probabilities, with one pass over the vocabulary."""

import math

import torch
from torch import Tensor

BLOCK = 128


def _draw(weights: Tensor, random: torch.Generator) -> Tensor:
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    total = cumulative[:, -1:]
    point = (1 - torch.empty_like(total).uniform_(generator=random)) * total
    return torch.searchsorted(cumulative, point)[:, 0].clamp_max(weights.shape[1] - 1)


def sample(
    probabilities: Tensor, rows: list[int], random: torch.Generator
) -> tuple[list[int], list[float]]:
    """A token and its log-probability for each of `rows`: first a block of words, then a word."""
    size = math.gcd(probabilities.shape[1], BLOCK)
    blocks, at = probabilities.unflatten(1, (-1, size)), torch.tensor(rows, device=random.device)
    block = _draw(blocks.sum(2)[at], random)
    tokens = block * size + _draw(blocks[at, block], random)
    return tokens.tolist(), probabilities[at, tokens].log().tolist()
