"""Whether a prompt fits, found at a small part of the cost of tokenising it."""

import re
import unicodedata
from collections.abc import Callable

from tokenizers import Tokenizer, decoders

from areal_hex.data.problems import Unusable

BEFORE_WORD = re.compile(r" (?<=\S )")
WORDS_KEPT = 200_000
PROBE = "It is one of the  best, isn't it?\n 12 345 + x_1 .\n\n\tdef f( é ):  \n"


class _Counts(dict[str, int]):
    def __init__(self, count: Callable[[str], int]) -> None:
        self._count = count

    def __missing__(self, word: str) -> int:
        if len(self) >= WORDS_KEPT:
            self.clear()
        return self.setdefault(word, self._count(word)) if len(word) < 200 else self._count(word)


class Ruler:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, limit: int, fix: str) -> None:
        self._tokenizer, self._vocabulary, self._limit, self._fix = (
            tokenizer,
            vocabulary,
            limit,
            fix,
        )
        self._added = tokenizer.num_special_tokens_to_add(False)
        self._first = _Counts(self._count)
        self._word = _Counts(lambda word: self._count(f" {word}"))
        tokens = tokenizer.get_vocab()
        self._all_known = max(tokens.values()) < vocabulary
        self._most_characters = (limit + 1) * max(map(len, tokens))
        # Byte-level tokenizers cut text into words first, and never merge across the cuts.
        self._by_words = (
            self._all_known
            and isinstance(tokenizer.decoder, decoders.ByteLevel)
            and not any(t.rstrip for t in tokenizer.get_added_tokens_decoder().values())
            and self._sum_of_words(PROBE) == self._count(PROBE)
        )

    def _count(self, text: str) -> int:
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        if not self._all_known and ids and max(ids) >= self._vocabulary:
            token = self._tokenizer.id_to_token(max(ids))
            raise Unusable("outside the model's vocabulary", f"it has the token {token}")
        return len(ids)

    def _sum_of_words(self, text: str) -> int:
        first, *words = BEFORE_WORD.split(text)
        return self._first[first] + sum(map(self._word.__getitem__, words))

    def at_most(self, text: str, add_start: bool) -> int:
        """A bound on the tokens, within the limit."""
        added = self._added * add_start
        # A token is at least one byte, unless normalising adds some. One more may be a space.
        bound = len(text.encode()) + added + 1
        if bound <= self._limit and self._all_known and unicodedata.is_normalized("NFKC", text):
            return bound
        if len(text) > self._most_characters:
            raise self._too_long(len(text), "characters")
        tokens = added + (self._sum_of_words(text) if self._by_words else self._count(text))
        if tokens > self._limit:
            raise self._too_long(tokens, "tokens")
        return tokens

    def _too_long(self, size: int, unit: str) -> Unusable:
        detail = f"it has {size:,} {unit}, the most; {self._fix}"
        return Unusable(f"longer than {self._limit:,} tokens", detail, size)
