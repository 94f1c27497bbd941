"""A step's samples as their groups arrive, and the work that each arrival makes possible."""

import numpy as np
from msgspec.structs import replace

from areal_hex.spec.job import Job
from areal_hex.trainer.advantages import advantages, gae, standardised
from areal_hex.trainer.packing import Sample
from areal_hex.wire.messages import Group

MOST_REWARD = 1e38  # in 32 bits
IDLE_GROUPS_A_WITNESS = 4


class Batch:
    """A sample's minibatch follows from its place in the order of arrival alone."""

    def __init__(self, job: Job, version: int) -> None:
        self._job, self._algorithm, self.version = job, job.algorithm, version
        self._parts = job.minibatch_places
        self.samples: list[Sample] = []
        self._seen = self._judged = 0  # this many were handed out, and have their advantage
        self.tokens, self.unusable, self.seconds = 0, 0, 0.0

    def minibatches(self) -> list[list[Sample]]:
        return [[self.samples[index] for index in part] for part in self._parts]

    def matters(self, sample: Sample) -> bool:
        """Whether a judged sample can have a gradient."""
        algorithm = self._algorithm
        return bool(algorithm.critic or algorithm.kl or algorithm.entropy or sample.advantage)

    def divisor(self, samples: list[Sample]) -> int:
        """What turns the sum of these samples' weighted losses into their average."""
        if self._algorithm.average == "token_mean":
            return sum(sample.response.sampled for sample in samples)
        fixed = self._algorithm.average == "fixed_length"
        return len(samples) * (self._job.generation.max_new_tokens if fixed else 1)

    def sampled_entropy(self) -> float:
        """An estimate that costs nothing. Observed tokens have log-probabilities of 0."""
        each = (np.frombuffer(s.response.logprobs, np.float32).sum() for s in self.samples)
        return -sum(map(float, each)) / self.tokens

    def add(self, groups: list[Group]) -> list[Sample]:
        """Given all groups so far, the samples that are new."""
        before, size = len(self.samples), self._job.batch.responses_per_prompt
        for number, group in enumerate(groups[before // size :], before // size):
            graded = all(abs(reward) < MOST_REWARD for reward in group.rewards)
            for response, reward in zip(group.responses, group.rewards, strict=True):
                weight = 1 / response.sampled if self._algorithm.average == "response_mean" else 1
                sound = np.isfinite(np.frombuffer(response.logprobs, np.float32).sum())
                if not sound:  # zeros make a gap too, which is held against its generator
                    response = replace(response, logprobs=bytes(len(response.logprobs)))
                if not (sound and graded):  # one such would spoil its whole minibatch
                    weight, self.unusable = 0, self.unusable + 1
                kept = reward if graded else 0
                sample = Sample(group.prompt, response, self.tokens, kept, weight, number)
                self.samples.append(sample)
                self.tokens += response.sampled
        return self.samples[before:]

    def work(self) -> tuple[list[Sample], list[Sample]]:
        """Which samples now get a proximal pass, and which a gradient.

        The first minibatch runs on the proximal weights anyway, and needs no pass of its own.
        """
        samples, first, seen, judged = self.samples, self._parts[0], self._seen, self._judged
        whole, self._seen = len(samples) == self._job.batch.responses, len(samples)
        if len(samples) > judged and (whole or self._algorithm.judges_groups_alone):
            (self._judge_tokens if self._algorithm.critic else self._judge)(samples[judged:])
            self._judged = len(samples)
        forward = [
            sample
            for index, sample in enumerate(samples[seen:], seen)
            if index not in first and (index >= self._judged or self.matters(sample))
        ]
        if whole and len(samples) > seen:
            forward = sorted(forward + self._witnesses(), key=lambda sample: sample.start)
        ready = [samples[index] for index in range(judged, self._judged) if index in first]
        return forward, list(filter(self.matters, ready))

    def _judge(self, samples: list[Sample]) -> None:
        table = np.array([(sample.reward, sample.response.sampled) for sample in samples], float)
        rewards, lengths = table.T.reshape(2, -1, self._job.batch.responses_per_prompt)
        found = advantages(rewards, lengths, self._algorithm.advantages).ravel().tolist()
        for sample, advantage in zip(samples, found, strict=True):
            sample.advantage = advantage

    def _judge_tokens(self, samples: list[Sample]) -> None:
        discounts = self._algorithm.gamma, self._algorithm.gae_lambda
        found = [gae(sample.reward, np.asarray(sample.values), *discounts) for sample in samples]
        standard = standardised(np.concatenate(found))
        for sample, own in zip(samples, found, strict=True):
            sample.returns = own + sample.values
            sample.advantage = standard[sample.start :][: len(own)]

    def _witnesses(self) -> list[Sample]:
        """Skipped responses to measure the gap on. A generator gone wrong may earn only zeros."""
        size = self._job.batch.responses_per_prompt
        groups = [self.samples[start : start + size] for start in range(0, len(self.samples), size)]
        idle = [group for group in groups if not any(map(self.matters, group))]
        chosen = [
            min(group, key=lambda sample: sample.response.length)
            for group in idle[self.version % IDLE_GROUPS_A_WITNESS :: IDLE_GROUPS_A_WITNESS]
        ]
        fresh = [s for s in self.samples if self.version in dict(s.response.spans)]
        chosen += [] if any(map(self.matters, fresh)) else fresh[:1]
        return list({sample.start: sample for sample in chosen}.values())
