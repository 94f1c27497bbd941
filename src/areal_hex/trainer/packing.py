"""Samples become packs: rows of tokens without padding."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from areal_hex.wire.messages import OBSERVED, Response

SIMILAR_LENGTH, SLACK_TOKENS = 0.85, 8
# Behind responses of more than this many times its length, a prompt's own attention matters
# little, and plain causal kernels are the fastest.
SHORT_RESPONSE = 2


@dataclass
class Sample:
    """`start` is the place of its first token among the batch's sampled tokens.

    `weight` is what each of its tokens counts in the loss. Arrays hold a number a sampled token.
    """

    prompt: bytes
    response: Response
    start: int = 0
    reward: float = 0
    weight: float = 1
    group: int = 0
    advantage: float | np.ndarray = 0
    reference: float | np.ndarray = 0
    values: float | np.ndarray = 0
    returns: float | np.ndarray = 0
    proximal: np.ndarray | None = None


@dataclass
class Sequences:
    """How attention sees a pack: as rows of keys, whose last ones have a query.

    `queries` and `keys` pick the pack's tokens into blocks of similar rows, whose `shapes` are
    (rows, queries, keys). What fills up a short row comes last, where causal attention ignores it.
    `collect` picks one result for each of the pack's tokens.
    """

    queries: Tensor
    keys: Tensor
    shapes: list[tuple[int, int, int]]
    collect: Tensor


def _as_sequences(groups: list[tuple[np.ndarray, list[np.ndarray]]], filler: int) -> Sequences:
    """`groups` are the places of each prompt and of its responses."""
    rows: list[tuple[int, np.ndarray]] = []  # how many keys have no query, and all keys
    for prompt, responses in groups:
        longest = max(map(len, responses))
        skip = len(prompt) * (len(responses) > 1 and longest <= SHORT_RESPONSE * len(prompt))
        rows += [(0, prompt)] if skip or not longest else []
        rows += [(skip, np.concatenate([prompt, own])) for own in responses if len(own)]
    queries, keys, shapes = [], [], [(0, 0, 0)]
    for skip, row in sorted(rows, key=lambda pair: (pair[0], -len(pair[1]))):
        count, asking, width = shapes[-1]
        unlike = len(row) - skip + SLACK_TOKENS < SIMILAR_LENGTH * asking
        if not count or unlike or skip != width - asking:
            shapes.append((0, len(row) - skip, len(row)))
            count, asking, width = shapes[-1]
        shapes[-1] = (count + 1, asking, width)
        keys.append(np.pad(row, (0, width - len(row)), "edge"))
        queries.append(keys[-1][skip:])
    _, first_places = np.unique(np.concatenate(queries), return_index=True)
    return Sequences(
        torch.from_numpy(np.concatenate(queries)),
        torch.from_numpy(np.concatenate(keys)),
        shapes[1:],
        torch.from_numpy(np.pad(first_places, (0, filler))),
    )


class Slicing(NamedTuple):
    """A rank takes its own of `ranks` equal runs of a pack, each a multiple of `unit` long."""

    rank: int = 0
    ranks: int = 1
    unit: int = 1


@dataclass
class Pack:
    """A rank's run of one row of tokens, in which responses to the same prompt share that prompt.

    `predictors` are the places whose output predicts each of `targets`, the sampled tokens,
    which have `places` in the batch and `owners` among the pack's responses. `sequences` and those
    responses' `lengths` describe the whole row. A pack stays on the host until its turn comes.
    """

    tokens: Tensor
    positions: Tensor
    sequences: Sequences
    predictors: Tensor
    targets: Tensor
    places: Tensor
    owners: Tensor
    lengths: Tensor
    behaviour: Tensor
    weight: Tensor
    advantage: Tensor
    reference: Tensor
    values: Tensor
    returns: Tensor
    group: Tensor
    ages: Tensor
    proximal: Tensor | None

    def to(self, device: torch.device) -> "Pack":
        def moved(record: Any) -> Any:
            tensors = {k: v for k, v in vars(record).items() if isinstance(v, Tensor)}
            return replace(
                record, **{k: v.to(device, non_blocking=True) for k, v in tensors.items()}
            )

        return replace(moved(self), sequences=moved(self.sequences))


def make_pack(samples: list[Sample], version: int, slicing: Slicing) -> Pack:
    """Without samples it has one token and no target, to keep a rank in the step's collectives."""
    blank = not samples
    samples = samples or [Sample(bytes(4), Response(bytes(4), bytes(4), [(0, 1)], False))]
    tokens, positions, predictors = [], [], []
    groups: dict[bytes, tuple[np.ndarray, list[np.ndarray]]] = {}
    size = 0

    def append(ids: np.ndarray, first_position: int) -> np.ndarray:
        nonlocal size
        tokens.append(ids)
        positions.append(np.arange(len(ids)) + first_position)
        size += len(ids)
        return np.arange(size - len(ids), size)

    for sample in samples:
        if sample.prompt not in groups:
            groups[sample.prompt] = append(np.frombuffer(sample.prompt, np.int32), 0), []
        shared, siblings = groups[sample.prompt]
        siblings.append(append(np.frombuffer(sample.response.tokens, np.int32)[:-1], len(shared)))
        predictors += [shared[-1:], siblings[-1]]

    filler = -size % (slicing.ranks * slicing.unit)  # no sequence holds these, so they do nothing
    length = (size + filler) // slicing.ranks
    start = slicing.rank * length
    responses = [sample.response for sample in samples]
    versions = np.repeat(*np.array([span for r in responses for span in r.spans]).T)
    sampled = versions != OBSERVED  # what an environment wrote is only ever input
    places = np.concatenate(predictors)[sampled] - start
    ours = (places >= 0) & (places < length) & (not blank)

    def by_token(parts: list[np.ndarray]) -> Tensor:
        row = np.concatenate([*parts, np.zeros(filler, int)])
        return torch.tensor(row[start : start + length])

    def by_target(parts: list[np.ndarray], dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(np.concatenate(parts)[ours]).to(dtype)

    def column(name: str) -> Tensor:
        parts = [np.full(n, getattr(s, name)) for s, n in zip(samples, lengths, strict=True)]
        return by_target(parts, torch.float)

    lengths = [response.sampled for response in responses]
    targets = np.frombuffer(b"".join(r.tokens for r in responses), np.int32)
    behaviour = np.frombuffer(b"".join(r.logprobs for r in responses), np.float32)
    proximal = [sample.proximal for sample in samples if sample.proximal is not None]
    return Pack(
        tokens=by_token(tokens),
        positions=by_token(positions),
        sequences=_as_sequences(list(groups.values()), filler),
        predictors=by_target([places], torch.long),
        targets=by_target([targets[sampled]], torch.long),
        places=by_target([s.start + np.arange(s.response.sampled) for s in samples], torch.long),
        behaviour=by_target([behaviour[sampled]], torch.float),
        owners=by_target([np.repeat(np.arange(len(samples)), lengths)], torch.long),
        lengths=torch.tensor(lengths),
        **{
            name: column(name) for name in ("weight", "advantage", "reference", "values", "returns")
        },
        group=by_target([np.repeat([s.group for s in samples], lengths)], torch.long),
        ages=by_target([version - versions[sampled]], torch.long),
        proximal=by_target(proximal, torch.float) if len(proximal) == len(samples) else None,
    )
