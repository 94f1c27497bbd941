from pathlib import Path

import pytest

from areal_hex.spec.algorithm import Algorithm, Optimizer
from areal_hex.spec.errors import InputError
from areal_hex.spec.job import make_job


def job(*settings, **values):
    return make_job({"model": "m", **values}, Path("job.yaml"), settings)


def test_a_preset_can_be_written_in_any_way_and_given_keys_win():
    wanted = Algorithm(preset="dr_grpo", advantages="centred", average="fixed_length", kl=0.01)
    assert {
        job("algorithm.kl=0.01", Algorithm="Dr. GRPO").algorithm,
        job("algorithm.kl=0.01", algorithm={"Preset": "dr-grpo", "KL": 1}).algorithm,
        job("algorithm=dr_grpo", "algorithm.kl=0.01", algorithm={"clip": 0.1}).algorithm,
        Algorithm.model_validate(wanted.model_dump()),
    } == {wanted}
    assert not job(
        algorithm={"preset": "dapo", "Dynamic_Sampling": False}
    ).algorithm.dynamic_sampling


def test_a_stored_algorithm_takes_another_preset_and_keeps_only_what_the_user_chose():
    stored = Algorithm(preset="gspo", kl=0.1).as_written()
    assert job("algorithm.preset=ppo", algorithm=stored).algorithm == Algorithm(
        preset="ppo", kl=0.1
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("algorithm=grop", "unknown preset 'grop'; did you mean 'grpo'"),
        ("algorithm.lambda=0.9", "did you mean 'gae_lambda'"),
        ("algorithm=grpo algorithm.gamma=0.9", "gamma has no effect without a critic"),
        ("algorithm=rloo batch.responses_per_prompt=1", "advantages compare .* within a group"),
        ("algorithm.dynamic_sampling=true batch.responses_per_prompt=1", "dynamic sampling"),
        ("generation.top_p=0.9", "generation: with top_p 0.9, the trainer's log-prob.* write 1"),
        ("generation.top_k=[1]", "with top_k"),
    ],
)
def test_settings_that_make_no_sense_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        job(*settings.split())


def test_neutral_sampling_settings_and_a_critic_without_groups_are_accepted():
    assert job(generation={"Top_P": 1.0, "top_k": -1, "min_p": None}) == job()
    assert job("batch.responses_per_prompt=1", algorithm="ppo").algorithm.critic


@pytest.mark.parametrize(
    ("schedule", "after_warm_up"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.8, 0.6, 0.4]),
        ("cosine", [1, 0.6 + 0.2 * 2**0.5, 0.6, 0.6 - 0.2 * 2**0.5]),
    ],
)
def test_schedules(schedule, after_warm_up):
    optimizer = Optimizer(schedule=schedule, warmup_steps=2, final_lr_share=0.2)
    shares = [optimizer.lr_share(done, 6) for done in range(6)]
    assert shares == pytest.approx([0.5, 1, *after_warm_up])
