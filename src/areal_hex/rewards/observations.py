"""An observation becomes the tokens between two of the model's turns, by its chat template."""

import json
import re
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer

from areal_hex.spec.errors import InputError
from areal_hex.spec.job import Job

SAID, OBSERVED = "@@said@@", "@@observed@@"
LONGEST_TOKEN = 256  # characters; it only spares us tokenising what cannot fit


class Observations:
    """The template renders a made-up exchange, so nothing that it does to history matters."""

    def __init__(self, tokenizer: Any, job: Job) -> None:
        assert job.environment
        self._tokenizer, self._options = tokenizer, job.data.template_options
        self._role = role = job.environment.role
        self._added = {n: token.content for n, token in tokenizer.added_tokens_decoder.items()}
        stored = json.loads(tokenizer.backend_tokenizer.to_str())
        without: dict[str, Any] = {"added_tokens": [], "truncation": None, "padding": None}
        self._plain = Tokenizer.from_str(json.dumps(stored | without))
        self._head: list[int] = []
        self._tail: list[int] = []
        self._cuts = 0, 0
        if not tokenizer.chat_template:
            return
        before, found, after = self._render(OBSERVED).partition(OBSERVED)
        if not found:
            raise InputError(
                f"environment.role: the model's chat template drops a {role}'s message"
            )
        # Text beside the observation is tokenised with it, as it is in a whole conversation.
        longest_first = sorted(self._added.values(), key=len, reverse=True)
        markers = re.compile("|".join(re.escape(t) for t in longest_first if t.strip()) or "(?!)")
        head = before[: max((m.end() for m in markers.finditer(before)), default=0)]
        tail = after[min((m.start() for m in markers.finditer(after)), default=len(after)) :]
        self._cuts = len(head), len(tail)
        self._head, self._tail = (
            tokenizer.encode(t, add_special_tokens=False) for t in (head, tail)
        )

    def _render(self, text: str) -> str:
        said = [("user", "?"), ("assistant", SAID), (self._role, text)]
        try:
            whole = self._tokenizer.apply_chat_template(
                [{"role": role, "content": content} for role, content in said],
                tokenize=False,
                add_generation_prompt=True,
                **self._options,
            )
            return str(whole.split(SAID, 1)[1])
        except Exception as error:  # a template may raise anything
            raise InputError(
                f"environment: the model's chat template refuses a {self._role}'s message after "
                f"the model's own: {error}"
            ) from None

    def _as_text(self, text: str) -> list[int]:
        ids = self._plain.encode(text, add_special_tokens=False).ids
        return [n for n in ids if n not in self._added or self._added[n] not in text]

    def ending(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.backend_tokenizer.decode(list(tokens[-16:]), False))

    def tokens(self, text: str, prompt: list[int] | None, last: int, room: int) -> list[int] | None:
        """`last` is the token that ended the model's turn. None if there are more than `room`.

        A `prompt` is given if it may lack the template's markers; the observation then has none.
        """
        if len(text) > room * LONGEST_TOKEN:
            return None
        marked = prompt is None or any(n in self._added and n in prompt for n in self._head)
        if self._tokenizer.chat_template and marked:
            rendered, (start, end) = self._render(text), self._cuts
            ids = self._head + self._as_text(rendered[start : len(rendered) - end]) + self._tail
            ending = next((n for n, token in enumerate(self._head) if token in self._added), None)
            if ending is not None and ids[ending] == last:
                ids = ids[ending + 1 :]
        else:
            ids = self._as_text(f"\n{text}\n")
        return ids if len(ids) <= room else None
