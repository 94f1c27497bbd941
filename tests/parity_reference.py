"""Two steps of training on plain transformers, for test_parity.py to compare with.

It goes one sequence at a time, and shares no code or table with the trainer.
"""

import functools
import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import torch
from tiny import load_reference, reference_logprobs

from areal_hex.wire.messages import OBSERVED, Group, Response

TEMPERATURE, LONGEST, LR, CRITIC_LR, DECAY, GRAD_CLIP = 0.7, 16, 3e-3, 1e-2, 0.05, 0.5
JOB = {
    "steps": 4,
    "generation": {"max_new_tokens": LONGEST, "temperature": TEMPERATURE},
    "optimizer": {
        "lr": LR,
        "critic_lr": CRITIC_LR,
        "schedule": "linear",
        "weight_decay": DECAY,
        "grad_clip": GRAD_CLIP,
    },
}
LR_SHARES = 1, 0.75
OVER_THE_BATCH = "areal", "ppo"

# For some presets. Some advantages are zero, and the second step's last minibatch has no other.
TIED_REWARDS = (
    ([1, 1, 1, 1], [0, 1, 1, 0], [0, 0.5, 1, 0.5]),
    ([1, 0, 0.5, 0.5], [0, 1, 0.5, 0.5], [0, 0, 0, 0]),
)
# Each response's tokens: sampled by Old weights or Fresh ones, or written by an Environment.
RESPONSES = "OOOEEEOOFFEFFF", "F", "OOOOFFFEE", "OOOOOOFFFFFFF"


def make_batch(model, step, responses, preset):
    """The old tokens are off-policy enough for their weights to matter."""
    random, groups = np.random.default_rng(step), []
    versions = {"O": step + 7, "F": step, "E": OBSERVED}
    for prompt_length, tied in zip((1, 7, 12), TIED_REWARDS[step], strict=True):
        prompt, samples = random.integers(96, size=prompt_length, dtype=np.int32).tobytes(), []
        for kinds in map(np.array, map(list, RESPONSES[:responses])):
            tokens = random.integers(96, size=len(kinds), dtype=np.int32).tobytes()
            logprobs = reference_logprobs(model, prompt, tokens, TEMPERATURE).detach().numpy()
            logprobs += random.normal(0, 0.3, len(kinds)) * (kinds == "O")
            logprobs[kinds == "E"] = 0
            spans = [(versions[kind], 1) for kind in kinds]
            samples.append(Response(tokens, logprobs.tobytes(), spans, False))
        rewards = tied if preset in ("grpo", "dapo", "rloo") else random.random(responses).tolist()
        groups.append(Group(prompt, samples, rewards))
    return groups


def by_checkpoint_name(model, pick):
    """In memory, transformers stacks a layer's experts, and their gate with their up."""
    tensors = {}
    for name, parameter in model.named_parameters():
        name = "score.weight" if parameter.shape[0] == 1 else name  # a critic's head
        prefix, _, last = name.rpartition(".")
        if not prefix.endswith(".experts"):
            tensors[name] = pick(parameter).clone()
            continue
        kinds = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
        for number, expert in enumerate(pick(parameter)):
            for kind, part in zip(kinds, expert.chunk(len(kinds)), strict=True):
                tensors[f"{prefix}.{number}.{kind}.weight"] = part.clone()
    return tensors


def outputs(model, sample):
    """The head's rows that predict the sampled tokens."""
    ids = torch.tensor([sample.prompt + sample.tokens])
    return model(ids).logits[0, len(sample.prompt) - 1 : -1][sample.mask]


def policy_of(model, sample):
    policy = torch.distributions.Categorical(logits=outputs(model, sample) / TEMPERATURE)
    return policy.log_prob(torch.tensor(sample.tokens)[sample.mask]), policy.entropy()


@torch.no_grad()
def samples_of(groups, model, start, critic, a):
    samples = []
    for group in groups:
        for response, reward in zip(group.responses, group.rewards, strict=True):
            s = SimpleNamespace(reward=reward, siblings=np.array(group.rewards))
            s.prompt = np.frombuffer(group.prompt, np.int32).tolist()
            s.tokens = np.frombuffer(response.tokens, np.int32).tolist()
            s.mask = torch.tensor([version != OBSERVED for version, _ in response.spans])
            s.behaviour = torch.tensor(np.frombuffer(response.logprobs, np.float32))[s.mask]
            s.proximal, s.reference = policy_of(model, s)[0], policy_of(start, s)[0]
            s.raw = torch.full_like(s.proximal, reward)
            if critic:
                s.values, later, following = outputs(critic, s)[:, 0], 0, 0
                for t in reversed(range(len(s.raw))):
                    delta = reward * (t == len(s.raw) - 1) + a.gamma * following - s.values[t]
                    s.raw[t] = later = delta + a.gamma * a.gae_lambda * later
                    following = s.values[t]
            samples.append(s)
    per_token = torch.cat([s.raw for s in samples])
    for s in samples:
        if a.preset in OVER_THE_BATCH:
            s.advantage = (s.raw - per_token.mean()) / per_token.std(correction=0)
        elif a.preset == "rloo":
            s.advantage = s.reward - (s.siblings.sum() - s.reward) / (len(s.siblings) - 1)
        else:
            spread = 1 if a.preset == "dr_grpo" else s.siblings.std() or 1
            s.advantage = (s.reward - s.siblings.mean()) / spread
    return samples


def policy_loss(model, s, a, seen):
    logprobs, entropy = policy_of(model, s)
    u = (logprobs - s.proximal).exp()
    if a.preset == "gspo":  # in the paper's GSPO-token form
        u = (logprobs - s.proximal).mean().exp().detach() * (logprobs - logprobs.detach()).exp()
    bounded = u.clamp(1 - a.clip, 1 + a.clip_high) * s.advantage
    k3 = (s.reference - logprobs).exp() - (s.reference - logprobs) - 1
    weight = (s.proximal - s.behaviour).exp()
    seen.update(
        clip_fraction=int((bounded < u * s.advantage).sum()),
        capped_fraction=int((weight > a.importance_cap).sum()),
        kl=k3.sum().item(),
        entropy=(entropy if a.entropy else -s.behaviour).sum().item(),
    )
    gain = torch.minimum(u * s.advantage, bounded) - a.kl * k3
    return -weight.clamp(max=a.importance_cap) * gain - a.entropy * entropy


def value_loss(critic, s, a, seen):
    values, returns = outputs(critic, s)[:, 0], s.raw + s.values
    near = s.values + (values - s.values).clamp(-a.value_clip, a.value_clip)
    seen.update(value_mean=s.values.sum().item())
    return torch.maximum((values - returns) ** 2, (near - returns) ** 2) / 2


def average(losses, preset):
    if preset in ("grpo", "gspo"):
        return sum(loss.mean() for loss in losses) / len(losses)
    if preset in ("rloo", "dr_grpo"):
        return torch.cat(losses).sum() / len(losses) / (1 if preset == "rloo" else LONGEST)
    return torch.cat(losses).mean()


def train(model, adam, loss_of, samples, a, seen):
    """The loss, the mean norm, and the weights before, each gradient and the weights after."""
    before, all_losses, norms, gradients = by_checkpoint_name(model, torch.detach), [], [], []
    halves = samples[: len(samples) // 2], samples[len(samples) // 2 :]
    for half in reversed(halves) if a.preset in OVER_THE_BATCH else halves:
        all_losses += (losses := [loss_of(model, s, a, seen) for s in half])
        adam.zero_grad()
        average(losses, a.preset).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), GRAD_CLIP).item())
        gradients.append(by_checkpoint_name(model, lambda p: p.grad))
        adam.step()
    tensors = before, gradients, by_checkpoint_name(model, torch.detach)
    return average(all_losses, a.preset).item(), np.mean(norms), tensors


def adam_for(model, lr):
    matrices, vectors = (
        [p for p in model.parameters() if (p.dim() > 1) == kind] for kind in (True, False)
    )
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    return torch.optim.AdamW(groups, lr, (0.9, 0.95), 1e-5, DECAY)


@functools.cache
def reference_steps(folder, responses, algorithm):
    """For two steps: the batch, what is logged, and `train`'s tensors for policy and critic."""
    given = json.loads(algorithm)
    usual = {"clip_high": given["clip"], "importance_cap": np.inf, "kl": 0, "entropy": 0}
    a = SimpleNamespace(**usual | given)
    model, start, critic, steps = load_reference(folder), load_reference(folder), None, []
    learners = [(model, adam_for(model, LR), policy_loss, LR, "loss", "grad_norm")]
    if a.preset == "ppo":
        critic = load_reference(folder)
        critic.lm_head = torch.nn.Linear(critic.config.hidden_size, 1, bias=False)
        torch.nn.init.zeros_(critic.lm_head.weight)
        adam = adam_for(critic, CRITIC_LR)
        learners.append((critic, adam, value_loss, CRITIC_LR, "value_loss", "critic_grad_norm"))
    for step, share in enumerate(LR_SHARES):
        groups, seen, tensors = make_batch(model, step, responses, a.preset), Counter(), []
        samples, logged = samples_of(groups, model, start, critic, a), {"lr": LR * share}
        for learner, adam, loss_of, lr, loss, norm in learners:
            for group in adam.param_groups:
                group["lr"] = lr * share
            logged[loss], logged[norm], own = train(learner, adam, loss_of, samples, a, seen)
            tensors.append(own)
        tokens = sum(len(s.proximal) for s in samples)
        steps.append((groups, logged | {k: v / tokens for k, v in seen.items()}, tensors))
    return steps
