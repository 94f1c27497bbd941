"""Two steps of training on plain transformers, for test_parity.py to compare with."""

import functools

import numpy as np
import torch
from tiny import load_reference, reference_logprobs

from areal_hex.wire.messages import Group, Response

TEMPERATURE, LR, DECAY, GRAD_CLIP = 0.7, 3e-3, 0.05, 0.5
JOB = {
    "generation": {"max_new_tokens": 16, "temperature": TEMPERATURE},
    "optimizer": {"lr": LR, "weight_decay": DECAY, "grad_clip": GRAD_CLIP},
}


# For advantages within groups. Some are zero, and the second step's last minibatch has no other.
TIED_REWARDS = (
    ([1, 1, 1, 1], [0, 1, 1, 0], [0, 0.5, 1, 0.5]),
    ([1, 0, 0.5, 0.5], [0, 1, 0.5, 0.5], [0, 0, 0, 0]),
)


def make_batch(model, step, responses, within):
    """Half of each response is fresh. The rest is off-policy enough for the weights to matter."""
    random, groups = np.random.default_rng(step), []
    for prompt_length, tied in zip((1, 7, 12), TIED_REWARDS[step], strict=True):
        prompt, samples = random.integers(96, size=prompt_length, dtype=np.int32).tobytes(), []
        for length in [14, 1, 9, 13][:responses]:
            tokens = random.integers(96, size=length, dtype=np.int32).tobytes()
            logprobs = reference_logprobs(model, prompt, tokens, TEMPERATURE).detach().numpy()
            old = length // 2
            logprobs[:old] += random.normal(0, 0.3, old)
            samples.append(
                Response(tokens, logprobs.tobytes(), [(step - 1, old), (step, length - old)], False)
            )
        rewards = tied if within == "group" else random.random(responses).tolist()
        groups.append(Group(prompt, samples, rewards))
    return groups


def by_checkpoint_name(model, pick):
    """In memory, transformers stacks a layer's experts, and their gate with their up."""
    tensors = {}
    for name, parameter in model.named_parameters():
        prefix, _, last = name.rpartition(".")
        if not prefix.endswith(".experts"):
            tensors[name] = pick(parameter).clone()
            continue
        kinds = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
        for number, expert in enumerate(pick(parameter)):
            for kind, part in zip(kinds, expert.chunk(len(kinds)), strict=True):
                tensors[f"{prefix}.{number}.{kind}.weight"] = part.clone()
    return tensors


def reference_step(model, adam, groups, within, clip):
    """AReaL's objective as its paper writes it, one sequence at a time."""
    samples = [
        (g.prompt, r, reward, np.array(g.rewards))
        for g in groups
        for r, reward in zip(g.responses, g.rewards, strict=True)
    ]
    per_token = np.concatenate([np.full(r.length, reward) for _, r, reward, _ in samples])
    proximal = [
        reference_logprobs(model, p, r.tokens, TEMPERATURE).detach() for p, r, *_ in samples
    ]
    total, norms, gradients, clipped = 0.0, [], [], 0
    halves = range(len(samples) // 2), range(len(samples) // 2, len(samples))
    for part in halves if within == "group" else reversed(halves):
        losses = []
        for index in part:
            prompt, response, reward, siblings = samples[index]
            peers = siblings if within == "group" else per_token
            advantage = (reward - peers.mean()) / (peers.std() or 1)
            behaviour = torch.tensor(np.frombuffer(response.logprobs, np.float32))
            u = (
                reference_logprobs(model, prompt, response.tokens, TEMPERATURE) - proximal[index]
            ).exp()
            bounded = u.clamp(1 - clip, 1 + clip) * advantage
            clipped += int((bounded < u * advantage).sum())
            losses.append(
                -(proximal[index] - behaviour).exp() * torch.minimum(u * advantage, bounded)
            )
        adam.zero_grad()
        torch.cat(losses).mean().backward()
        total += torch.cat(losses).sum().item()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), GRAD_CLIP).item())
        gradients.append(by_checkpoint_name(model, lambda p: p.grad))
        adam.step()
    return total / len(per_token), np.mean(norms), gradients, clipped / len(per_token)


@functools.cache
def reference_steps(folder, responses, within, clip):
    """For two steps: the batch, the weights before, what the step saw, the weights after."""
    model, steps = load_reference(folder), []
    matrices, vectors = (
        [p for p in model.parameters() if (p.dim() > 1) == kind] for kind in (True, False)
    )
    adam = torch.optim.AdamW(
        [{"params": matrices}, {"params": vectors, "weight_decay": 0}], LR, (0.9, 0.95), 1e-5, DECAY
    )
    for step in range(2):
        groups, start = (
            make_batch(model, step, responses, within),
            by_checkpoint_name(model, torch.detach),
        )
        seen = reference_step(model, adam, groups, within, clip)
        steps.append((groups, start, seen, by_checkpoint_name(model, torch.detach)))
    return steps
