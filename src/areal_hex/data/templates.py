"""A prompt becomes the text that the model gets: through its chat template, exactly once."""

import functools
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from areal_hex.data.problems import Unusable
from areal_hex.spec.data import Data
from areal_hex.spec.errors import InputError
from areal_hex.spec.prompts import Prompt

TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", "tokenizer.model", "vocab.json", "merges.txt",
    "additional_chat_templates/*.jinja",
)  # fmt: skip
# What opens the assistant's turn for Qwen, DeepSeek, Llama 3, Gemma, Phi and gpt-oss.
ANY_MODELS_MARKER = re.compile(
    r"<(\|im_start\|>assistant|｜Assistant｜>|\|start_header_id\|>assistant|start_of_turn>model"
    r"|\|assistant\|>|\|start\|>assistant)"
)
TAG = re.compile(r"<[/\w|｜]+>")
HOLE = '\0A&"{é\n\n  b\0'
OWN, FOREIGN = "own", "foreign"


def load_tokenizer(folder: Path) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it would miss torch aloud
    # Not AutoTokenizer: it rebuilds some tokenizers by the model's type, ignoring their own file.
    from transformers import PreTrainedTokenizerFast

    try:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    except Exception as error:  # tokenizers raises plain Exception
        raise InputError(f"model: the tokenizer in {folder} does not load: {error}") from None
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


class Template:
    """`marked` counts the prompts that came with the model's `OWN` markers, or `FOREIGN` ones."""

    def __init__(self, tokenizer: Any, data: Data) -> None:
        self._tokenizer, self._data = tokenizer, data
        self._wraps_text = data.system_prompt or (data.chat_template and tokenizer.chat_template)
        self._start = tokenizer.bos_token or None
        self._end_of_turn, self._opens_with_start = None, False
        self._frame = functools.lru_cache(maxsize=256)(self._find_frame)
        self.marked: Counter[str] = Counter()
        if tokenizer.chat_template:
            try:
                before, _, after = self._apply([{"role": "user", "content": "\0"}]).rpartition("\0")
            except Unusable as error:
                raise InputError(f"model: its chat template fails: {error.detail}") from None
            markers = [t for t in tokenizer.get_added_vocab() if t.strip() and t in after]
            self._end_of_turn = min(markers, key=after.index, default=None)
            self._opens_with_start = bool(self._start and before.startswith(self._start))
        for option in data.template_options:
            if option not in str(tokenizer.chat_template):
                raise InputError(f"data.template_options: the model's template has no `{option}`")

    def _apply(self, messages: list[dict[str, Any]]) -> str:
        if not self._tokenizer.chat_template:
            raise Unusable("messages, but the model has no chat template", "give text instead")
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages,
                    tokenize=False,
                    add_generation_prompt=True,
                    **self._data.template_options,
                )
            )
        except Exception as error:  # a template may raise anything
            raise Unusable("refused by the chat template", str(error)) from None

    def _find_frame(self, earlier: bytes) -> tuple[str, str, bool] | None:
        """The text around a user's last message, and whether that is trimmed, if it is so plain."""
        bare, padded = (
            self._apply([*msgspec.json.decode(earlier), {"role": "user", "content": content}])
            for content in (HOLE, f"\n {HOLE} \n")
        )
        before, _, after = bare.partition(HOLE)
        if bare.count(HOLE) == 1 and padded in (bare, f"{before}\n {HOLE} \n{after}"):
            return before, after, padded == bare
        return None

    def _chat(self, earlier: list[dict[str, Any]], last: dict[str, Any]) -> str:
        if self._data.system_prompt and not (earlier and earlier[0]["role"] == "system"):
            earlier = [{"role": "system", "content": self._data.system_prompt}, *earlier]
        content = last["content"] + self._data.prompt_suffix
        # Templates look in a message for such things as <tool_response> and /no_think.
        steers = TAG.search(content) or "/think" in content or "_think" in content
        plain = len(last) == 2 and last["role"] == "user" and not steers
        if plain and (frame := self._frame(msgspec.json.encode(earlier))):
            before, after, trims = frame
            return f"{before}{content.strip() if trims else content}{after}"
        return self._apply([*earlier, last | {"content": content}])

    def _as_it_is(self, text: str, template_would_start: bool = False) -> tuple[str, bool]:
        if self._start and text.startswith(self._start):
            return text, False
        return (f"{self._start}{text}", False) if template_would_start else (text, True)

    def _markers(self, text: str) -> str | None:
        if self._end_of_turn and self._end_of_turn in text:
            return OWN
        if ANY_MODELS_MARKER.search(text) or "[/INST]" in text:
            known = self._tokenizer.added_tokens_encoder if not self._end_of_turn else ()
            return OWN if any(token in text for token in known) else FOREIGN
        return None

    def text(self, prompt: Prompt) -> tuple[str, bool]:
        """The text to tokenise, and whether the tokenizer should still add its start token."""
        *earlier, last = (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        )
        markers = self._markers(last["content"])
        if earlier and (markers or any(self._markers(turn["content"]) for turn in earlier)):
            fix = "the template would nest them; remove them, or give the whole prompt as text"
            raise Unusable("chat markers in one of several messages", fix)
        if markers:
            self.marked[markers] += 1
            return self._as_it_is(last["content"], markers == OWN and self._opens_with_start)
        if isinstance(prompt, str) and not self._wraps_text:
            return self._as_it_is(prompt + self._data.prompt_suffix)
        return self._chat(earlier, last), False
