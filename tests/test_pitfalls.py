"""Faults known from other systems that no other test would notice."""

import itertools
import re
from types import SimpleNamespace

import pytest
from support import ROOT

from areal_hex.spec.job import Job
from areal_hex.spec.plan import LOGIT_CHUNK_TOKENS
from areal_hex.spec.run import Attempt


def test_nothing_relies_on_file_locks_or_sqlite():
    """Neither can be trusted on NFS or Lustre."""
    banned = re.compile(r"(import|from) (fcntl|sqlite3|filelock|dbm|shelve)\b|os\.lockf")
    sources = list((ROOT / "src").rglob("*.py"))
    assert sources and not [path for path in sources if banned.search(path.read_text())]


@pytest.mark.slow
def test_logits_exist_for_one_chunk_of_tokens_at_a_time():
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    from areal_hex.trainer.head import score_tokens

    sizes, words, tokens = [], 500, 5 * LOGIT_CHUNK_TOKENS

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    head, alone = torch.randn(words, 8), SimpleNamespace(size=lambda: 1, rank=lambda: 0)
    head.main_grad, targets = torch.zeros_like(head), torch.randint(words, (tokens,))
    with Watch():
        slopes = lambda logprobs, _: torch.ones_like(logprobs), torch.ones(tokens)
        score_tokens(torch.randn(tokens, 8), head, targets, 1, alone, *slopes)
    assert max(sizes) == words * LOGIT_CHUNK_TOKENS


@pytest.mark.slow
def test_no_restart_replays_a_generators_random_numbers(tmp_path):
    from areal_hex.generator.__main__ import _next_seed

    def seeds(run):
        found = []
        for attempt, round_number, index, _ in itertools.product((1, 2), (1, 2), (0, 1), "ab"):
            place = Attempt(tmp_path / run / str(attempt), round_number)
            place.round_folder.mkdir(parents=True, exist_ok=True)
            context = SimpleNamespace(attempt=place, index=index, job=Job(model="a/b"))
            found.append(_next_seed(context))
        return found

    assert (first := seeds("one")) == seeds("another") and len(set(first)) == 16
