"""Deadlines on the controller's waits. A role is judged by its progress, not by its speed."""

from collections.abc import Collection

from areal_hex.controller.machine import ANY_GENERATOR
from areal_hex.spec.job import Timeouts
from areal_hex.wire import messages as m


class Watchdog:
    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._missing: dict[str, float] = {}
        self._silent: dict[str, float] = {}
        self._stalled: dict[str, float] = {}

    def heard(self, role: str, message: m.Message) -> None:
        self._silent.pop(role, None)
        if isinstance(message, m.Hello):  # it may be gone again before we next look
            self._missing.pop(ANY_GENERATOR if message.generator else role, None)
        if not isinstance(message, m.Pulse) or message.parts:
            self._stalled.pop(role, None)

    def overdue(
        self, missing: Collection[str], present: Collection[str], owed: dict[str, str], now: float
    ) -> dict[str, str]:
        """The roles to give up on, each with the reason. `owed` is what each role is yet to do."""
        start, stall = self._timeouts.start_seconds, self._timeouts.stall_seconds
        self._missing = {role: self._missing.get(role, now) for role in missing}
        self._silent = {role: self._silent.get(role, now) for role in present}
        self._stalled = {role: self._stalled.get(role, now) for role in owed}
        found = {}
        for role, since in self._silent.items():
            # The trainer answers only between its tasks.
            key = "stall_seconds" if role == m.TRAINER else "silence_seconds"
            if now - since > (seconds := getattr(self._timeouts, key)):
                found[role] = f"silent for {seconds:g} s (timeouts.{key})"
        for role, since in self._stalled.items():
            if now - since > stall:
                found[role] = (
                    f"no progress on {owed[role]} for {stall:g} s (timeouts.stall_seconds)"
                )
        for role, since in self._missing.items():
            if now - since > start:
                found[role] = f"did not start within {start:g} s (timeouts.start_seconds)"
        # The others may only be waiting for its weights.
        return {m.TRAINER: found[m.TRAINER]} if m.TRAINER in found else found
