"""Whether a prompt fits, found at a small part of the cost of tokenising it."""

import re
import unicodedata
from collections.abc import Callable

from tokenizers import Tokenizer, decoders

from areal_hex.data.problems import Unusable

BEFORE_WORD = re.compile(r" (?<=\S )")
WORDS_KEPT, LONGEST_KEPT = 200_000, 200
DROPPED_SPACES = 64  # beside each token, since some tokenizers make none of white space
PROBE = "It is one of the  best, isn't it?\n 12 345 + x_1 .\n\n\tdef f( é ):  \n"


class _Counts(dict[str, int]):
    def __init__(self, count: Callable[[str], int]) -> None:
        self._count = count

    def __missing__(self, word: str) -> int:
        if len(self) >= WORDS_KEPT:
            self.clear()
        count = self._count(word)
        return self.setdefault(word, count) if len(word) < LONGEST_KEPT else count


class _Bounds(_Counts):
    """A word is tokenised only when it comes again. Until then, its bytes and its space count."""

    def __init__(self, count: Callable[[str], int]) -> None:
        super().__init__(count)
        self._met: set[int] = set()

    def __missing__(self, word: str) -> int:
        if hash(word) in self._met:
            return super().__missing__(word)
        if len(self._met) >= WORDS_KEPT:
            self._met.clear()
        self._met.add(hash(word))
        return len(word.encode()) + 1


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
        self._word_at_most = _Bounds(self._word.__getitem__)
        tokens = tokenizer.get_vocab()
        self._all_known = max(tokens.values()) < vocabulary
        self._most_characters = (limit + 1) * (max(map(len, tokens)) + DROPPED_SPACES)
        # Byte-level tokenizers cut text into words first, and never merge across the cuts.
        self._by_words = (
            self._all_known
            and isinstance(tokenizer.decoder, decoders.ByteLevel)
            and not any(t.rstrip for t in tokenizer.get_added_tokens_decoder().values())
            and self._sum(PROBE, self._word) == self._count(PROBE)
        )

    def _count(self, text: str) -> int:
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        if not self._all_known and ids and max(ids) >= self._vocabulary:
            token = self._tokenizer.id_to_token(max(ids))
            raise Unusable("outside the model's vocabulary", f"it has the token {token}")
        return len(ids)

    def _sum(self, text: str, counts: _Counts) -> int:
        first, *words = BEFORE_WORD.split(text)
        return self._first[first] + sum(map(counts.__getitem__, words))

    def _tighter(self, text: str, excess: int) -> int:
        """Counts by words just far enough to save `excess`, if they have over 3 bytes a token."""
        cut = found.start() if (found := BEFORE_WORD.search(text, excess * 3 // 2)) else len(text)
        return self._sum(text[:cut], self._word_at_most) + len(text[cut:].encode())

    def at_most(self, text: str, add_start: bool) -> int:
        """A bound on the tokens, within the limit."""
        if len(text) > self._most_characters:
            raise self._too_long(len(text), "characters")
        added = self._added * add_start
        # A token is at least one byte, unless normalising adds some. One more may be a space.
        if self._all_known and unicodedata.is_normalized("NFKC", text):
            bound = len(text.encode()) + added + 1
            if bound > self._limit and self._by_words:
                bound = self._tighter(text, bound - self._limit) + added
            if bound <= self._limit:
                return bound
        tokens = added + (self._sum(text, self._word) if self._by_words else self._count(text))
        if tokens > self._limit:
            raise self._too_long(tokens, "tokens")
        return tokens

    def _too_long(self, size: int, unit: str) -> Unusable:
        detail = f"it has {size:,} {unit}, the most; {self._fix}"
        return Unusable(f"longer than {self._limit:,} tokens", detail, size)
