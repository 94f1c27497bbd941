"""Each response goes from a generator to the reward server, and back again for another turn."""

from collections.abc import Callable

from areal_hex.controller.groups import Group
from areal_hex.controller.router import Router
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
        self._made_by: dict[tuple[int, int], str] = {}  # of the responses at the reward server

    @property
    def overdue(self) -> int:
        """A reward may need the whole group, so none is due while a response of it still runs."""
        return sum(not self._groups[number].open for number, _ in self._made_by)

    def grades_for(self, name: str) -> bool:
        return name in self._made_by.values()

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

    def generated(self, number: int, index: int, response: m.Response) -> None:
        group = self._groups[number]
        made = response.length - group.open.pop(index)
        self._router.delivered(group.replica, made)
        if response.unfinished:
            group.recalled[index] = response
        else:
            self._stragglers.ended(group, index, made)
            group.responses[index], self._made_by[number, index] = response, group.replica
            about = response.tokens, response.truncated, group.held_out, group.birth
            self._send(REWARD, m.Grade(number, index, group.row, *about))
        self._finish_moving(number)

    def answered(self, answer: m.Observed | m.Graded | m.GradingFailed) -> Group | None:
        """Returns the group once all its responses have been judged."""
        number, index, group = answer.group, answer.index, self._groups[answer.group]
        del self._made_by[number, index]
        if isinstance(answer, m.Graded):
            group.grades[index] = answer
        elif isinstance(answer, m.GradingFailed):
            group.failures.append(answer)
        else:
            response = group.responses.pop(index).after(answer.tokens)
            self._router.load(group.destination or group.replica, 1)
            if group.destination:
                group.recalled[index] = response
                self._finish_moving(number)
            else:
                self._generate(number, {index: response})
        return self._groups.pop(number) if group.judged else None

    def _finish_moving(self, number: int) -> None:
        group = self._groups[number]
        if group.destination and group.recalled and not group.open:
            recalled, group.recalled = group.recalled, {}
            group.replica, group.destination = group.destination, None
            group.moves += 1
            self._generate(number, recalled)

    def _generate(self, number: int, begun: dict[int, m.Response]) -> None:
        group = self._groups[number]
        group.open |= {index: response.length for index, response in begun.items()}
        self._stragglers.started(group, begun)
        self._send(group.replica, m.Generate(number, group.prompt, group.deadline, begun))
