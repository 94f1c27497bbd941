"""The embedded engine's KV cache, in pages, and attention over them."""

import heapq
from array import array
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from areal_hex.spec.model import ModelConfig

PAGE = 32  # tokens
SCRATCH_SLOT = 0  # in a page that nobody reads

Attend = Callable[[int, Tensor], Tensor]
"""From a layer's number and its queries, [token, head, dim], to a result of the same shape."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Run(NamedTuple):
    """The first `length` tokens in some pages."""

    pages: "array[int]"
    length: int


class Feed(NamedTuple):
    """Tokens for the model. They are the last of `runs`, a prompt and perhaps a response."""

    tokens: list[int]
    runs: list[Run]

    def positions(self) -> range:
        end = sum(run.length for run in self.runs)
        return range(end - len(self.tokens), end)

    def slots(self) -> list[int]:
        pages, end = self.runs[-1]
        return [pages[at // PAGE] * PAGE + at % PAGE for at in range(end - len(self.tokens), end)]

    def reads(self) -> tuple["array[int]", "array[int]"]:
        """Its pages, and how many tokens each has for it."""
        pages, filled = array("q"), array("q")
        for run in self.runs:
            full = (run.length - 1) // PAGE
            pages += run.pages[: full + 1]
            filled += array("q", [PAGE]) * full
            filled.append(run.length - full * PAGE)
        return pages, filled


class Cache:
    def __init__(
        self, config: ModelConfig, tokens: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._heads, self._dim = config.num_attention_heads, config.head_dim
        self._kv_heads, self._device = config.num_key_value_heads, device
        # Beyond the scratch page, a longest sequence has two part-filled ones and one to grow into.
        count = pages_for(tokens) + 4
        shape = (config.num_hidden_layers, count, self._kv_heads)
        # Scores come out in the keys' type, and Qwen2's are too large for 16 bits.
        self._keys = torch.empty(*shape, self._dim, PAGE, dtype=torch.float32, device=device)
        self._values = torch.empty(*shape, PAGE, self._dim, dtype=dtype, device=device)
        self._layers = list(zip(self._keys, self._values, strict=True))
        self._free = list(range(1, count))  # lowest first, so a CPU maps only what a run needs

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def grow(self, pages: "array[int]", tokens: int) -> None:
        while len(pages) * PAGE < tokens:
            pages.append(page := heapq.heappop(self._free))
            self._keys[:, page] = self._values[:, page] = 0  # a mask does not hide a NaN

    def release(self, pages: "array[int]") -> None:
        while pages:
            heapq.heappush(self._free, pages.pop())

    def writer(self, slots: Tensor) -> Callable[[int, Tensor, Tensor], None]:
        pages, offsets = slots // PAGE, slots % PAGE

        def write(layer: int, keys: Tensor, values: Tensor) -> None:
            self._layers[layer][0][pages, :, :, offsets] = keys.float()
            self._layers[layer][1][pages, :, offsets] = values

        return write

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self._device)

    def decode_attention(self, count: int, rows: Tensor, pages: Tensor, filled: Tensor) -> Attend:
        """One query for each of `count` rows. The other three list each page that a row reads.

        Both products are weighted sums of a page's lines, which `embedding_bag` takes where they
        lie. So the work follows the true lengths, and a group's rows read one copy of a prompt.
        """
        heads, dim = self._heads, self._dim
        shared = self._range(heads) // (heads // self._kv_heads)
        blocks = (pages.int()[:, None] * self._kv_heads + shared).view(-1, 1)
        mask = torch.where(self._range(PAGE) < filled[:, None, None], 0.0, -torch.inf)
        owners = rows[:, None, None].expand(-1, heads, 1)
        zero, zeros = (mask.new_zeros(count, heads, width) for width in (1, dim))

        def weighted_sums(cache: Tensor) -> Callable[[int, Tensor], Tensor]:
            size, width = cache.shape[-2:]
            lines = (blocks * size + self._range(size)).flatten()
            starts, tables = self._range(len(blocks)) * size, cache.flatten(1, 3).unbind()
            return lambda layer, weights: torch.embedding_bag(
                tables[layer], lines, starts, per_sample_weights=weights.view(-1).to(cache.dtype)
            )[0].view(-1, heads, width)

        of_keys, of_values = weighted_sums(self._keys), weighted_sums(self._values)

        def attend(layer: int, queries: Tensor) -> Tensor:
            scores = mask.add(of_keys(layer, queries.index_select(0, rows)), alpha=dim**-0.5)
            top = zero.scatter_reduce(0, owners, scores.amax(2, True), "amax", include_self=False)
            shares = scores.sub_(top.gather(0, owners)).exp_()
            mixed = zeros.index_add(0, rows, of_values(layer, shares).float())
            return mixed.div_(zero.scatter_add(0, owners, shares.sum(2, True))).to(queries.dtype)

        return attend

    def _visible(self, feed: Feed) -> tuple[Tensor, Tensor]:
        """A feed's pages, and the causal mask of its tokens over them."""
        pages, filled = (torch.tensor(part, device=self._device) for part in feed.reads())
        used = (self._range(PAGE) < filled[:, None]).flatten()
        at = torch.tensor(feed.positions(), device=self._device)[:, None]
        return pages, torch.where(used & (used.cumsum(0) <= at + 1), 0, -torch.inf).to(self._values)

    def prefill_attention(self, feeds: list[Feed]) -> Attend:
        visible, lengths = [self._visible(feed) for feed in feeds], [len(f.tokens) for f in feeds]

        def attend(layer: int, queries: Tensor) -> Tensor:
            keys, values = self._layers[layer]
            results = []
            for q, (pages, mask) in zip(queries.split(lengths), visible, strict=True):
                # Each is [key-value head, its query heads, token, dim].
                q = q.unflatten(1, (self._kv_heads, -1)).permute(1, 2, 0, 3)
                k, v = (
                    x.transpose(0, 1)
                    .flatten(1, 2)
                    .contiguous()
                    .to(q)[:, None]
                    .expand(-1, q.shape[1], -1, -1)
                    for x in (keys.index_select(0, pages).mT, values.index_select(0, pages))
                )
                results.append(F.scaled_dot_product_attention(q, k, v, mask).permute(2, 0, 1, 3))
            return torch.cat(results).flatten(1, 2)

        return attend
