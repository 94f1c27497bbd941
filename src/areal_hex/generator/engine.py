"""What the generator role needs of an engine."""

from collections.abc import Awaitable, Sequence
from typing import Protocol

from areal_hex.generator.draft import Draft
from areal_hex.weights.flat import FlatWeights
from areal_hex.wire.messages import Response


class Engine(Protocol):
    staged: FlatWeights
    """Host memory for the next version, which fills while generation carries on."""

    async def start(self) -> None:
        """Return once the engine can take its first weights."""

    async def run(self) -> None:
        """Work until something fails."""

    def generate(
        self, group: int, prompt: list[int], deadline: int, drafts: Sequence[Draft]
    ) -> Sequence[Awaitable[Response]]:
        """Carry on each response, from softmax(logits / temperature) with no other filter.

        A draft gets its tokens soon after they are made, since only those outlive the process.
        The earliest deadline is the first to start and the last to be evicted.
        """

    def recall(self, group: int) -> None:
        """End the group's open responses now, as unfinished, with all that they have."""

    async def swap(self, version: int, digests: dict[str, int]) -> float:
        """Take the staged weights and prove them the trainer's. Return the seconds of the pause.

        Running responses keep their tokens. Nothing cached under the old weights survives.
        """

    async def progress(self) -> object:
        """A value that keeps changing while tokens are being made."""
