"""One pass over a job's data, which finds every unusable row and yields the run's copy."""

import functools
from collections.abc import Callable, Iterator

from areal_hex.data.layouts import FIELDS, Columns, Layout
from areal_hex.data.lengths import Ruler
from areal_hex.data.problems import Problems, Unusable
from areal_hex.data.sources import Records
from areal_hex.data.templates import FOREIGN, OWN, Template
from areal_hex.spec.errors import InputError
from areal_hex.spec.job import Job
from areal_hex.spec.prompts import Entry, Prompts, Rendered, Row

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

    def _entry(self, layout: Layout, columns: Columns) -> tuple[Row, Rendered]:
        row = layout.row(columns)
        if not self._tools:
            return row, Rendered("", False, 0)
        template, ruler = self._tools
        text, add_start = template.text(row.prompt)
        return row, Rendered(text, add_start, ruler.at_most(text, add_start))

    def entries(self, held_out: bool) -> Iterator[Entry]:
        data, first = self._job.data, 0
        for place, source in enumerate(data.eval if held_out else data.train):
            layout = Layout(source, self._job.reward_of(place, held_out), place)
            records, problems = Records(source, held_out, layout.names), Problems()
            yield from problems.sift(records, functools.partial(self._entry, layout))
            self._conclude(records.name, first, layout, problems)
            first += problems.rows

    def _conclude(self, path: str, first: int, layout: Layout, found: Problems) -> None:
        data, rows = self._job.data, found.rows
        marked = self._tools[0].marked if self._tools else {}
        if found.count == rows or (found.count and not data.skip_unusable):
            self._refusals.append(found.report(path))
            self._skipping_helps |= found.count < rows
        else:
            taken = "".join(
                f", {what}s from `{'`, `'.join(dict.fromkeys(filter(None, names)))}`"
                for what, names in zip(FIELDS, zip(*layout.used), strict=True)  # noqa: B905
                if any(names)
            )
            self._tell(f"{path}: rows {first:,} to {first + rows - 1:,}{taken}")
            for kind, count in marked.items():
                self._tell(f"{'warning: ' * (kind == FOREIGN)}{count:,} prompts {MARKED[kind]}")
            for key in ("system_prompt", "prompt_suffix"):
                if marked and getattr(data, key):
                    self._tell(f"warning: data.{key} is not added to prompts with chat markers")
            if count := layout.code_as_maths:
                self._tell(f"warning: {count:,} rows of code have no tests, so are graded as maths")
            if found.count:
                self._tell(f"warning: {found.report(path, 'are skipped')}")
        marked.clear()

    def finish(self) -> None:
        if self._skipping_helps:
            self._refusals.append("Fix them, or leave them out with --set data.skip_unusable=true")
        if self._refusals:
            raise InputError("\n".join(self._refusals))


def check_copy(copy: Prompts, old: Job, new: Job, held_out: bool) -> None:
    """The rows of a run that resumes under another reward must serve that one too."""
    for place, source in enumerate(new.data.eval if held_out else new.data.train):
        if (reward := new.reward_of(place, held_out)) == old.reward_of(place, held_out):
            continue
        layout = Layout(source, reward)
        for number in copy.of_source(place).tolist():
            stored = copy.row(number)
            try:
                if layout.row(stored.columns).answer is not None and stored.answer is None:
                    raise Unusable("no answer", "it was copied for its tests alone")
            except Unusable as problem:
                raise InputError(
                    f"the run's row {number}, from {source.path}, cannot be graded by `{reward}` "
                    f"({problem.kind}: {problem.detail}); keep its reward, or launch a new run"
                ) from None
