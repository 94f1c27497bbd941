"""Which layouts the trainer accepts, and how its ranks wait. test_parity.py runs the layouts."""

import asyncio
from unittest import mock

import pytest

from areal_hex.spec.errors import RunError
from areal_hex.spec.model import ModelShape
from areal_hex.spec.run import Attempt
from areal_hex.trainer import __main__ as rank

DENSE = {
    "model_type": "qwen3",
    "hidden_size": 64,
    "intermediate_size": 100,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "vocab_size": 96,
    "max_position_embeddings": 512,
}
SPARSE = DENSE | {"model_type": "qwen3_moe", "num_experts": 12, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("config", "tps", "cp", "ep", "dp", "problem"),
    [
        (DENSE, [4, 1], 4, 1, 3, None),
        (DENSE, [1, 3], 1, 1, 1, "tp 3 does not divide the model's num_key_value_heads"),
        (DENSE, [8], 1, 1, 1, "intermediate_size of 100"),
        (DENSE, [1, 4], 8, 1, 1, "tp 4 × cp 8"),
        (DENSE, [1], 1, 2, 2, "has no experts"),
        (SPARSE, [8, 2], 2, 4, 1, None),
        (SPARSE, [8], 1, 8, 1, "12 experts"),
        (SPARSE, [4, 1], 1, 4, 2, "tp 1 × cp 1 × dp 2 devices"),
    ],
)
def test_a_layout_is_accepted_or_refused_with_its_arithmetic(config, tps, cp, ep, dp, problem):
    found = ModelShape.model_validate(config).layout_problem(tps, cp, ep, dp)
    assert problem in found if problem else found is None


def test_later_ranks_wait_for_the_controller_under_the_start_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr(rank, "claim_device", mock.Mock())
    monkeypatch.setattr(rank, "join_ranks", mock.Mock())
    context = mock.MagicMock(attempt=Attempt(tmp_path), index=1, start_seconds=0)
    with pytest.raises(RunError, match=r"controller did not start .*start_seconds"):
        asyncio.run(rank.serve(context))
