"""Which graded groups the trainer gets, and with what rewards."""

from areal_hex.controller.groups import Group
from areal_hex.spec.job import Job
from areal_hex.wire import messages as m

FEWEST_FAILED = 16
FEWEST_FILTERED, FILTERED_BATCHES = 256, 10


class Screen:
    def __init__(self, job: Job) -> None:
        self._filters, self._batch = job.algorithm.dynamic_sampling, job.batch.prompts
        self._failed = self._filtered = 0  # in a row

    def admits(self, group: Group) -> bool:
        if group.failures:
            self._failed += 1
            return False
        filtered = self._filters and len(set(group.rewards)) == 1
        self._failed, self._filtered = 0, self._filtered + 1 if filtered else 0
        return not filtered

    def reason_to_give_up(self, last: Group) -> str | None:
        if self._failed >= max(self._batch, FEWEST_FAILED):
            return (
                f"grading failed for {self._failed} groups in a row, "
                f"the last time with {last.failures[0].reason}"
            )
        if self._filtered >= max(FILTERED_BATCHES * self._batch, FEWEST_FILTERED):
            return (
                f"dynamic sampling filtered {self._filtered} groups in a row, as all responses of "
                f"each got one reward (the last time {last.rewards[0]:g}): the prompts are too "
                "easy or too hard for the model, or the reward tells none apart"
            )
        return None


def overlong_penalty(length: int, job: Job) -> float:
    """DAPO's soft punishment (arXiv 2503.14476, eq. 13): it grows over the last of the room."""
    most, algorithm = job.generation.max_new_tokens, job.algorithm
    return algorithm.overlong_penalty * max(
        1 - (most - length) / (algorithm.overlong_share * most), 0
    )


def for_trainer(group: Group, job: Job) -> m.Group:
    responses = [group.responses[index] for index in range(group.size)]
    rewards = [
        reward - overlong_penalty(response.length, job)
        for reward, response in zip(group.rewards, responses, strict=True)
    ]
    return m.Group(group.prompt, responses, rewards)
