"""Each response goes from a generator to the reward server, and back again for another turn."""

import itertools
from collections import Counter
from collections.abc import Callable

from areal_hex.controller.groups import Group
from areal_hex.controller.router import Replica, Router
from areal_hex.controller.stragglers import Stragglers
from areal_hex.wire import messages as m
from areal_hex.wire.messages import REWARD


class Rollouts:
    def __init__(
        self, router: Router, longest: int, send: Callable[[str, m.Message], None]
    ) -> None:
        self._router, self._send = router, send
        self._stragglers = Stragglers(router, longest)
        self._groups: dict[int, Group] = {}
        self._grading: set[tuple[int, int]] = set()
        self._homeless: set[int] = set()  # groups with responses to carry on, and no generator

    @property
    def overdue(self) -> int:
        """A reward may need the whole group, so none is due while a response of it still runs."""
        return sum(not (self._groups[n].open or self._groups[n].recalled) for n, _ in self._grading)

    def running(self) -> Counter[str]:
        """By generator. The router also counts those that another has yet to hand in."""
        return Counter(group.replica for group in self._groups.values() for _ in group.open)

    def grades_for(self, name: str) -> bool:
        return any(self._groups[number].replica == name for number, _ in self._grading)

    def join(self, name: str, replica: Replica) -> None:
        self._router.add(name, replica)
        self._stragglers.join(name)

    def leave(self, name: str, trusted: bool) -> list[m.Response]:
        """Returns the responses that it was working on, as they will carry on."""
        self._router.remove(name)
        left = []
        for number, group in self._groups.items():
            if group.destination == name:
                group.destination = None
            if group.replica == name:
                for index, parts in group.open.items():
                    left.append(m.joined(parts) if trusted and parts[1:] else parts[0])
                    group.recalled[index] = left[-1]
                group.replica, group.open = "", {}
            self._finish_moving(number)
        return left

    def rehouse(self, fit_for: Callable[[Group], list[str]]) -> None:
        """The most urgent first, as generators have room."""
        for number in sorted(self._homeless, key=lambda n: (self._groups[n].deadline, n)):
            group = self._groups[number]
            if not self._router.has_room:
                break
            if name := self._router.assign_among(fit_for(group), len(group.recalled)):
                group.destination = name
                self._homeless.remove(number)
                self._finish_moving(number)

    def grade_again(self) -> None:
        """Whole groups, since a reward may need all of one."""
        for number, group in self._groups.items():
            group.grades, group.failures = {}, []
            for index in group.responses:
                self._grade(number, index)

    def start(self, number: int, group: Group, name: str) -> None:
        """The router has already made room for it."""
        self._groups[number], group.replica = group, name
        self._generate(number, dict.fromkeys(range(group.size), m.NOT_BEGUN))

    def pass_time(self, seconds: float) -> None:
        self._router.pass_time(seconds)
        self._stragglers.pass_time(seconds)

    def move_stragglers(self, deadline: int) -> None:
        groups = self._groups.items()
        due = {n: g for n, g in groups if g.open and g.deadline <= deadline and not g.held_out}
        for number in self._stragglers.move(due) if due else ():
            self._send(due[number].replica, m.Recall(number))

    def reported(self, parts: list[tuple[int, int, m.Response]]) -> None:
        for number, index, part in parts:
            self._groups[number].open[index].append(part)

    def generated(self, number: int, index: int, response: m.Response) -> None:
        group = self._groups[number]
        made = response.length - group.open.pop(index)[0].length
        self._router.delivered(group.replica, made)
        if response.unfinished:
            group.recalled[index] = response
        else:
            self._stragglers.ended(group, index, made)
            group.responses[index] = response
            self._grade(number, index)
        self._finish_moving(number)

    def _grade(self, number: int, index: int) -> None:
        group = self._groups[number]
        response = group.responses[index]
        self._grading.add((number, index))
        ends = itertools.accumulate(count for _, count in response.spans)
        spans = zip(response.spans, ends, strict=True)
        observed = [(end - count, end) for (version, count), end in spans if version == m.OBSERVED]
        about = response.tokens, response.truncated, group.held_out, group.birth, observed
        self._send(REWARD, m.Grade(number, index, group.row, *about))

    def answered(self, answer: m.Observed | m.Graded | m.GradingFailed) -> Group | None:
        """Returns the group once all its responses have been judged."""
        number, index, group = answer.group, answer.index, self._groups[answer.group]
        self._grading.remove((number, index))
        if isinstance(answer, m.Graded):
            group.grades[index] = answer
        elif isinstance(answer, m.GradingFailed):
            group.failures.append(answer)
        else:
            response = group.responses.pop(index).after(answer.tokens)
            if name := "" if number in self._homeless else group.destination or group.replica:
                self._router.load(name, 1)
            if name and not group.destination:
                self._generate(number, {index: response})
            else:
                group.recalled[index] = response
                self._finish_moving(number)
        return self._groups.pop(number) if group.judged else None

    def _finish_moving(self, number: int) -> None:
        group = self._groups[number]
        if not group.recalled or group.open:
            return
        if not group.destination:
            self._homeless.add(number)
        else:
            recalled, group.recalled = group.recalled, {}
            group.replica, group.destination = group.destination, None
            group.moves += 1
            self._generate(number, recalled)

    def _generate(self, number: int, begun: dict[int, m.Response]) -> None:
        group = self._groups[number]
        group.open |= {index: [response] for index, response in begun.items()}
        self._stragglers.started(group, begun)
        self._send(group.replica, m.Generate(number, group.prompt, group.deadline, begun))
