"""One pass over a job's data, which finds every unusable row and yields the run's copy."""

from collections.abc import Callable, Iterator

from areal_hex.data.layouts import Layout
from areal_hex.data.lengths import Ruler
from areal_hex.data.problems import Problems, Unusable
from areal_hex.data.sources import records
from areal_hex.data.templates import FOREIGN, OWN, Template
from areal_hex.spec.errors import InputError
from areal_hex.spec.job import Job
from areal_hex.spec.prompts import Entry, Rendered, Row

Tell = Callable[[str], None]
MARKED = {
    OWN: "have the model's chat markers already, and are taken as they are",
    FOREIGN: "have another model's chat markers, which this one reads as plain text. They are "
    "taken as they are; if a column has the bare question, name it in `prompt`, beside `path`",
}


class Check:
    """Without a template and a ruler, prompts are neither rendered nor measured."""

    def __init__(self, job: Job, tell: Tell, tools: tuple[Template, Ruler] | None) -> None:
        self._job, self._tell, self._tools = job, tell, tools
        self._refusals: list[str] = []
        self._skipping_helps = False

    def _rendered(self, row: Row) -> Rendered:
        if not self._tools:
            return Rendered("", False, 0)
        template, ruler = self._tools
        text, add_start = template.text(row.prompt)
        return Rendered(text, add_start, ruler.at_most(text, add_start))

    def entries(self, held_out: bool) -> Iterator[Entry]:
        data, first = self._job.data, 0
        for place, source in enumerate(data.eval if held_out else data.train):
            layout, problems = Layout(source, place), Problems()
            reward = self._job.reward_of(place, held_out)
            for number, (line, record) in enumerate(records(source, held_out, layout.names)):
                try:
                    if isinstance(record, Unusable):
                        raise record
                    row = layout.row(record, reward)
                    yield row, self._rendered(row)
                except Unusable as problem:
                    problems.add(problem, number, line)
                    yield f"{problem.kind}: {problem.detail}"
            self._conclude(source.path, first, number + 1, layout, problems)
            first += number + 1

    def _conclude(self, path: str, first: int, rows: int, layout: Layout, found: Problems) -> None:
        marked = self._tools[0].marked if self._tools else {}
        if found.count == rows or (found.count and not self._job.data.skip_unusable):
            self._refusals.append(found.report(path, rows))
            self._skipping_helps |= found.count < rows
        else:
            taken = "".join(
                f", {what}s from `{'`, `'.join(dict.fromkeys(filter(None, names)))}`"
                for what, names in zip(("prompt", "answer"), zip(*layout.used), strict=True)  # noqa: B905
                if any(names)
            )
            self._tell(f"{path}: rows {first:,} to {first + rows - 1:,}{taken}")
            for kind, count in marked.items():
                self._tell(f"{'warning: ' * (kind == FOREIGN)}{count:,} prompts {MARKED[kind]}")
            if found.count:
                self._tell(f"warning: {found.report(path, rows, 'are skipped')}")
        marked.clear()

    def finish(self) -> None:
        if self._skipping_helps:
            self._refusals.append("Fix them, or leave them out with --set data.skip_unusable=true")
        if self._refusals:
            raise InputError("\n".join(self._refusals))
