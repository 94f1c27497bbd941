from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from areal_hex.spec.algorithm import Algorithm, Optimizer
from areal_hex.spec.errors import InputError
from areal_hex.spec.job import make_job
from areal_hex.trainer.batch import Batch
from areal_hex.trainer.head import score_tokens
from areal_hex.trainer.objective import Objective
from areal_hex.trainer.packing import Slicing, make_pack
from areal_hex.wire.messages import Group, Response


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


GROUPS, SIZE, LONGEST, WORDS = 2, 4, 8, 11
ALONE = SimpleNamespace(size=lambda: 1, rank=lambda: 0)


def surrogate(ratio, advantage, low=0.2, high=0.2):
    return torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def mean(terms):
    return sum(terms := list(terms)) / len(terms)


def z_score(o):
    return (o.reward - o.group.mean()) / o.group.std()


def areal(batch):
    rewards = np.concatenate([[o.reward] * len(o.new) for o in batch])
    return torch.cat(
        [
            (o.old - o.behaviour).exp()
            * surrogate((o.new - o.old).exp(), (o.reward - rewards.mean()) / rewards.std())
            for o in batch
        ]
    ).mean()


def grpo(batch):
    def kl(o):
        return o.reference.exp() / o.new.exp() - (o.reference - o.new) - 1

    return mean((surrogate((o.new - o.old).exp(), z_score(o)) - 0.04 * kl(o)).mean() for o in batch)


def dr_grpo(batch):
    return mean(
        surrogate((o.new - o.old).exp(), o.reward - o.group.mean()).sum() / LONGEST for o in batch
    )


def rloo(batch):
    """REINFORCE. Taking the constant `old` off leaves the gradient, and adding 1 gives our loss."""
    return mean(
        (o.reward - (o.group.sum() - o.reward) / (SIZE - 1)) * (o.new - o.old + 1).sum()
        for o in batch
    )


def dapo(batch):
    gains = [surrogate((o.new - o.old).exp(), z_score(o), 0.2, 0.28).sum() for o in batch]
    return sum(gains) / sum(len(o.new) for o in batch)


def gspo(batch):
    def ratio(o):
        return (o.new.sum().exp() / o.old.sum().exp()) ** (1 / len(o.new))

    return mean(surrogate(ratio(o), z_score(o), 3e-4, 4e-4) for o in batch)


def ppo(batch, gamma=0.99, gae_lambda=0.95):
    found = []
    for o in batch:
        rewards, following = [0] * (len(o.new) - 1) + [o.reward], [*o.values[1:], 0]
        deltas = np.array(rewards) + gamma * np.array(following) - o.values
        for t in range(len(deltas)):
            found.append(sum((gamma * gae_lambda) ** k * d for k, d in enumerate(deltas[t:])))
    advantages = torch.tensor((found - np.mean(found)) / np.std(found))
    clipped = surrogate(torch.cat([(o.new - o.old).exp() for o in batch]), advantages)
    return clipped.mean() + 0.01 * torch.cat([o.entropy for o in batch]).mean()


@pytest.mark.parametrize(
    ("paper", "keys", "drift"),
    [
        (areal, {}, 0.3),
        (grpo, {"kl": 0.04}, 0.3),
        (dr_grpo, {}, 0.3),
        (rloo, {}, 0),
        (dapo, {}, 0.3),
        (gspo, {}, 1e-3),
        (ppo, {"gamma": 0.99, "gae_lambda": 0.95, "entropy": 0.01}, 0.3),
    ],
)
def test_a_preset_has_the_loss_and_gradient_of_its_paper(paper, keys, drift):
    """The policy has moved by `drift` since the step began. Only AReaL's paper has stale tokens."""
    random, batch, groups = np.random.default_rng(0), [], []

    def noise(*shape):
        return torch.tensor(random.normal(size=shape), dtype=torch.float32)

    head = noise(WORDS, 3).requires_grad_()
    for rewards in random.random((GROUPS, SIZE)):
        groups.append(Group(bytes(4), [], rewards.tolist()))
        for reward, length in zip(rewards, random.integers(1, LONGEST, SIZE).tolist(), strict=True):
            o = SimpleNamespace(reward=reward, group=rewards, hidden=noise(length, 3))
            tokens = random.integers(WORDS, size=length, dtype=np.int32)
            policy = torch.distributions.Categorical(logits=o.hidden.requires_grad_() @ head.T)
            o.new, o.entropy = policy.log_prob(torch.tensor(tokens)), policy.entropy()
            o.old, o.reference = (o.new.detach() + size * noise(length) for size in (drift, 0.5))
            o.behaviour, o.values = o.old + (paper is areal) * noise(length), random.random(length)
            logprobs = o.behaviour.numpy().tobytes()
            groups[-1].responses.append(Response(tokens.tobytes(), logprobs, [(0, length)], False))
            batch.append(o)
    (wanted := -paper(batch)).backward()

    settings = job(
        algorithm={"preset": paper.__name__, **keys},
        batch={"prompts": GROUPS, "responses_per_prompt": SIZE},
        generation={"max_new_tokens": LONGEST},
    )
    ours, objective = Batch(settings, 0), Objective(settings, torch.device("cpu"))
    for sample, o in zip(ours.add(groups), batch, strict=True):
        sample.proximal, sample.reference = o.old.numpy(), o.reference.numpy()
        sample.values = o.values
    ours.work()
    head.main_grad, alone = torch.zeros_like(head), SimpleNamespace(tp=ALONE, cp=ALONE)
    model = SimpleNamespace(head=head, is_critic=False, pg_collection=alone)
    hidden = torch.cat([o.hidden for o in batch]).detach().requires_grad_()
    divisor = ours.divisor(ours.samples)
    objective.loss(model, make_pack(ours.samples, 0, Slicing()), hidden, 1 / divisor).backward()

    loss, clipped = objective.sums[:2].tolist()
    assert loss / divisor == pytest.approx(wanted.item(), abs=1e-6)
    assert bool(clipped) == bool(drift)
    torch.testing.assert_close(head.main_grad, head.grad)
    torch.testing.assert_close(hidden.grad, torch.cat([o.hidden.grad for o in batch]))


def test_the_head_in_fp16_takes_a_flat_distribution_over_more_words_than_fp16_can_count():
    torch.manual_seed(0)
    hidden, head = torch.randn(2, 8).half(), (0.01 * torch.randn(100_000, 8)).half()
    head.main_grad, targets = torch.zeros(head.shape), torch.tensor([3, 5])
    found = score_tokens(hidden, head, targets, 1, ALONE, lambda logprobs, _: torch.ones(2))
    exact = [tensor.float().requires_grad_() for tensor in (hidden, head)]
    (exact[0] @ exact[1].T).log_softmax(1)[[0, 1], targets].sum().backward()
    for ours, tensor in zip((found.hidden_grad, head.main_grad), exact, strict=True):
        assert (ours - tensor.grad).norm() < 2e-3 * tensor.grad.norm()
