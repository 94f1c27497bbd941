"""A step's samples as their groups arrive, and the work that each arrival makes possible."""

import numpy as np

from areal_hex.spec.job import Job
from areal_hex.trainer.loss import advantages
from areal_hex.trainer.packing import Sample
from areal_hex.wire.messages import Group


class Batch:
    """A sample's minibatch follows from its place in the order of arrival alone."""

    def __init__(self, job: Job, version: int) -> None:
        self._job, self._version = job, version
        self._parts = job.minibatch_places
        self._samples: list[Sample] = []
        self._judged = 0  # this many samples have their advantage
        self.tokens, self.seconds = 0, 0.0

    def minibatches(self) -> list[list[Sample]]:
        return [[self._samples[index] for index in part] for part in self._parts]

    def take(self, groups: list[Group]) -> tuple[list[Sample], list[Sample]]:
        """Given all groups so far: which samples now get a proximal pass, and which a gradient.

        The first minibatch runs on the proximal weights anyway, and needs no pass of its own.
        """
        samples, first, each = self._samples, self._parts[0], self._job.batch.responses_per_prompt
        seen, judged = len(samples), self._judged
        for group in groups[seen // each :]:
            for response in group.responses:
                samples.append(Sample(group.prompt, response, self.tokens))
                self.tokens += response.length
        whole, within = len(groups) == self._job.batch.prompts, self._job.algorithm.advantages
        if len(samples) > judged and (whole or within == "group"):
            new = groups[judged // each :]
            rewards = np.array([group.rewards for group in new])
            lengths = np.array([[response.length for response in g.responses] for g in new])
            found = advantages(rewards, lengths, within).ravel().tolist()
            for sample, advantage in zip(samples[judged:], found, strict=True):
                sample.advantage = advantage
            self._judged = len(samples)
        forward = [
            sample
            for index, sample in enumerate(samples[seen:], seen)
            if index not in first and (sample.advantage or index >= self._judged)
        ]
        if whole and len(samples) > seen:
            forward = sorted(forward + self._witness(), key=lambda sample: sample.start)
        ready = [samples[index] for index in range(judged, self._judged) if index in first]
        return forward, [sample for sample in ready if sample.advantage]

    def _witness(self) -> list[Sample]:
        """A fresh response to measure `logprob_gap` on, where every such response is skipped."""
        fresh = [s for s in self._samples if self._version in dict(s.response.spans)]
        return [] if any(sample.advantage for sample in fresh) else fresh[:1]
