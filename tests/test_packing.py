import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from areal_hex.costs.packs import PROMPT_COPY, deal
from areal_hex.spec.architecture import Architecture
from areal_hex.spec.job import Job
from areal_hex.trainer.advantages import advantages
from areal_hex.trainer.batch import Batch
from areal_hex.trainer.packing import Sample, Slicing, make_pack
from areal_hex.wire.messages import OBSERVED, Group, Response

SHAPE = Architecture(
    model_type="llama",
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=4,
    num_attention_heads=4,
    vocab_size=96,
    max_position_embeddings=8192,
)


def sample(prompt, length, number):
    return Sample(
        np.full(5, prompt, np.int32).tobytes(),
        Response(bytes(4 * length), bytes(4 * length), [(0, length)], False),
        advantage=number,
    )


@given(st.lists(st.integers(1, 59), min_size=1, max_size=60), st.integers(1, 5))
def test_every_sample_lands_in_one_pack_within_the_budget(lengths, replicas):
    groups = [number // 4 for number in range(len(lengths))]
    dealt = deal(SHAPE, groups, [5] * len(lengths), lengths, replicas, 64)
    assert len(dealt) == replicas
    packs = [pack for ours in dealt for pack in ours]
    assert sorted(index for pack in packs for index in pack) == list(range(len(lengths)))
    for pack in packs:
        prompts = len({groups[index] for index in pack})
        held = prompts + (len(pack) - prompts) * PROMPT_COPY
        assert sum(lengths[index] for index in pack) + 5 * held <= 64


def test_replicas_and_packs_are_balanced_by_cost_and_not_by_tokens():
    lengths = [4000] + [100] * 80  # attention makes the first dearer than all the others
    arguments = SHAPE, range(81), [1] * 81, lengths
    assert deal(*arguments, 2, 20_000)[0] == [[0]]
    assert [len(pack) for pack in deal(*arguments, 1, 9000)[0]] == [1, 80]


@pytest.mark.parametrize(("prompt", "shares"), [(400, [8, 0]), (4, [4, 4])])
def test_a_group_is_split_only_where_that_gains_more_than_its_prompt_costs(prompt, shares):
    dealt = deal(SHAPE, [0] * 8, [prompt] * 8, [16] * 8, 2, 1024)
    assert [sum(map(len, packs)) for packs in dealt] == shares


def work_by_arrival(within, rewards):
    """As each group comes, the numbers of the samples that get a proximal pass or a gradient."""
    sizes = {"prompts": len(rewards), "responses_per_prompt": 2, "minibatches": 2}
    batch = Batch(Job(model="m", batch=sizes, algorithm={"advantages": within}), version=0)
    groups = [Group(bytes(4), [sample(0, 1, 0).response] * 2, pair) for pair in rewards]
    taken = ((batch.add(groups[: count + 1]), batch.work())[1] for count in range(len(groups)))
    return [tuple([s.start for s in samples] for samples in work) for work in taken]


def test_work_starts_as_groups_arrive_and_skips_zero_advantages():
    rewards = [[0, 1], [1, 1], [0, 1], [0, 0]]  # 2 is there for its gap alone
    assert work_by_arrival("group", rewards) == [([], [0, 1]), ([], []), ([4, 5], []), ([2], [])]
    assert work_by_arrival("batch", rewards) == [
        ([0, 1], []),
        ([2, 3], []),
        ([], []),
        ([], [4, 5, 6, 7]),
    ]


def test_a_step_without_any_advantage_still_measures_the_gap_on_one_response():
    assert work_by_arrival("group", [[1, 1], [0, 0]]) == [([], []), ([0], [])]


SAMPLES = [sample(1, 3, 0), sample(1, 1, 1), sample(1, 2, 2), sample(2, 2, 3)]


def test_a_pack_has_no_padding_and_holds_a_prompt_once():
    pack = make_pack(SAMPLES, 0, Slicing())
    assert pack.positions.tolist() == [0, 1, 2, 3, 4, 5, 6, 5, 0, 1, 2, 3, 4, 5]
    assert pack.predictors.tolist() == [4, 5, 6, 4, 4, 7, 12, 13]


def test_observed_tokens_are_input_but_no_target():
    tokens, spans = np.arange(10, 16, dtype=np.int32), [(0, 2), (OBSERVED, 3), (1, 1)]
    response = Response(tokens.tobytes(), np.arange(6, dtype=np.float32).tobytes(), spans, False)
    pack = make_pack([Sample(bytes(4), response)], 1, Slicing())
    assert pack.tokens.tolist() == [0, 10, 11, 12, 13, 14]
    assert pack.predictors.tolist() == pack.behaviour.tolist() == [0, 1, 5]
    assert (pack.targets.tolist(), pack.ages.tolist()) == ([10, 11, 15], [1, 1, 0])


def test_attention_takes_the_prompt_of_short_responses_once():
    sequences = make_pack([sample(1, 4, 0)] * 3, 0, Slicing()).sequences
    assert sequences.shapes == [(1, 5, 5), (3, 3, 8)]


def test_context_ranks_hold_equal_runs_and_each_target_once():
    runs = [make_pack(SAMPLES, 0, Slicing(rank, ranks=3, unit=2)) for rank in range(3)]
    assert [run.positions.tolist() for run in runs] == [
        [0, 1, 2, 3, 4, 5],
        [6, 5, 0, 1, 2, 3],
        [4, 5, 0, 0, 0, 0],
    ]
    assert [run.predictors.tolist() for run in runs] == [[4, 5, 4, 4], [0, 1], [0, 1]]
    assert [run.advantage.tolist() for run in runs] == [[0, 0, 1, 2], [0, 2], [3, 3]]


def test_a_pack_moves_whole_and_its_original_stays_on_the_host():
    def devices(pack):
        values = [*vars(pack).values(), *vars(pack.sequences).values()]
        return {value.device.type for value in values if hasattr(value, "device")}

    pack = make_pack(SAMPLES, 0, Slicing())
    assert (devices(pack.to("meta")), devices(pack)) == ({"meta"}, {"cpu"})


def test_advantages():
    rewards, lengths = (
        np.array([[1.0, 0.0, 0.0], [0.1, 0.1, 0.1]]),
        np.array([[1, 2, 3], [4, 5, 6]]),
    )
    in_groups = advantages(rewards, lengths, "group")
    assert (
        in_groups[0] == pytest.approx([2**0.5, -(0.5**0.5), -(0.5**0.5)]) and not in_groups[1].any()
    )
    per_token = np.repeat(advantages(rewards, lengths, "batch"), lengths.ravel())
    assert (per_token.mean(), per_token.std()) == pytest.approx((0, 1))
    assert not advantages(np.full((2, 3), 0.1), lengths, "batch").any()
