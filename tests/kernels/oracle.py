"""Random attention problems, and their answers in float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from specjax_kernels import NO_PAGE, Pool, Rows
from specjax_kernels.pages import to_stored


@dataclasses.dataclass(frozen=True)
class Shape:
    width: int
    kv_heads: int
    group: int
    dim: int
    page_size: int
    context: int
    dtype: str


@dataclasses.dataclass
class Problem:
    q: np.ndarray
    tokens: np.ndarray  # [batch, kv_heads, context, 2 * dim], in order
    pool: np.ndarray  # the same, on shuffled pages, with NaN in every unused slot
    rows: Rows
    scales: np.ndarray | None  # for int8, on the same pages, where `pool` then holds whole numbers
    run: int | None = None  # the number of tokens, if the rows are packed

    def poison(self, unread):
        """Puts NaN in the pool wherever `unread` [batch, kv_heads, context] holds."""
        live = np.arange(self.tokens.shape[2]) < self.rows.lengths[:, None, None]
        row, head, position = np.nonzero(np.broadcast_to(unread & live, self.tokens.shape[:3]))
        page, slot = np.divmod(position, self.pool.shape[2])
        for leaf in jax.tree.leaves((self.pool, self.scales)):
            leaf[self.rows.table[row, page], head, slot] = np.nan

    def forget_before(self, window):
        """Spoils every slot and every entry of the table that lies before a row's window."""
        first, page_size = self.rows.starts[:, None] - window + 1, self.pool.shape[2]
        self.poison((np.arange(self.tokens.shape[2]) < first)[:, None])
        gone = np.arange(self.rows.table.shape[1]) < first // page_size
        self.rows.table[gone] = np.resize([NO_PAGE, 10**6], gone.sum())

    def arguments(self, stored):
        """The flat queries, the pool and the rows, as the kernels take them."""
        if self.scales is None:
            pool = Pool(to_stored(jnp.asarray(self.pool), stored))
        else:
            pool = Pool(np.nan_to_num(self.pool, nan=127).astype(np.int8), self.scales)
        return jax.tree.map(jnp.asarray, (self.flat(self.q), pool, self.rows))

    def pack(self, tokens):
        """Moves the rows' queries together into a run of so many tokens, with a gap before each row."""
        counts = self.rows.counts
        offsets = np.cumsum(counts + 1, dtype=np.int32) - counts
        return dataclasses.replace(self, rows=dataclasses.replace(self.rows, offsets=offsets), run=tokens)

    def flat(self, x, fill=np.nan):
        """Lays [batch, width, ...] out as the run of tokens."""
        if self.rows.offsets is None:
            return x.reshape(-1, *x.shape[2:])
        run = np.full((self.run, *x.shape[2:]), fill, x.dtype)
        for row, offset, count in zip(x, self.rows.offsets, self.rows.counts, strict=True):
            run[offset : offset + count] = row[:count]
        return run


def make_problem(shape, lengths, counts, seed, starts=None):
    random, batch = np.random.default_rng(seed), len(lengths)
    scaled, table_width = shape.dtype == "int8", shape.context // shape.page_size

    def normal(*size):
        dtype = jnp.dtype("bfloat16" if scaled else shape.dtype)
        return random.standard_normal(size).astype(dtype).astype(np.float32)

    def on_pages(tokens):
        pool = np.full((table.size + 1, shape.kv_heads, shape.page_size, tokens.shape[-1]), np.nan, np.float32)
        for row, length in enumerate(lengths):
            page, slot = np.divmod(np.arange(length), shape.page_size)
            pool[table[row, page], :, slot] = tokens[row, :, :length].swapaxes(0, 1)
        return pool

    tokens = normal(batch, shape.kv_heads, shape.context, 2 * shape.dim)
    table = random.permutation(batch * table_width + 1)[1:].reshape(batch, table_width)
    if scaled:
        steps = (tokens * 32).round().clip(-127, 127)
        factors = random.uniform(1 / 128, 1 / 32, (*tokens.shape[:3], 2)).astype(np.float32)
        tokens, pool, scales = steps * factors.repeat(shape.dim, axis=-1), on_pages(steps), on_pages(factors)
    else:
        pool, scales = on_pages(tokens), None
    for row, length in enumerate(lengths):
        table[row, -(-length // shape.page_size) :] = random.choice([NO_PAGE, 10**6])
    starts = np.subtract(lengths, counts) if starts is None else starts
    rows = Rows(*(np.asarray(each, np.int32) for each in (table, lengths, starts, counts)), shape.width)
    q = normal(batch, shape.width, shape.kv_heads * shape.group, shape.dim)
    return Problem(q, tokens, pool, rows, scales)


def visible_keys(problem, window=None):
    """[batch, width, context]"""
    rows, queries, keys = problem.rows, np.arange(problem.q.shape[1]), np.arange(problem.tokens.shape[2])
    behind = (rows.starts[:, None] + queries)[..., None] - keys
    causal = (behind >= 0) & (behind < (window or np.inf))
    return causal & (keys < rows.lengths[:, None, None]) & (queries < rows.counts[:, None])[..., None]


def solve(problem, visible):
    """Output, logsumexp and probabilities, under a mask that broadcasts to [batch, width, heads, context]."""
    heads, dim = problem.q.shape[2:]
    tokens = problem.tokens.astype(np.float64).repeat(heads // problem.tokens.shape[1], axis=1)
    scores = np.einsum("bwhd,bhkd->bwhk", problem.q, tokens[..., :dim], optimize=True) / dim**0.5
    weights = np.exp(scores) * visible
    total = weights.sum(-1, keepdims=True)
    probs = weights / np.where(total > 0, total, 1)
    with np.errstate(divide="ignore"):
        return (
            np.einsum("bwhk,bhkd->bwhd", probs, tokens[..., dim:], optimize=True),
            np.log(total[..., 0]),
            probs,
        )


def assert_matches(partial, problem, visible, dtype):
    out, logsumexp, _ = solve(problem, visible)
    # Some backends round the softmax weights to the KV's dtype.
    np.testing.assert_allclose(partial.out, problem.flat(out, 0), atol=2e-5 if dtype == "float32" else 1e-2)
    np.testing.assert_allclose(partial.logsumexp, problem.flat(logsumexp, -np.inf), atol=5e-5)


def assert_scores_match(scores, problem, visible, reduce, block=1, rounded=False):
    probs = solve(problem, visible)[2]
    grouped = probs.reshape(*probs.shape[:2], problem.tokens.shape[1], -1, probs.shape[-1])
    reduced = getattr(np, reduce)(grouped, (1, 3))
    pooled = np.add.reduceat(reduced, np.arange(0, reduced.shape[-1], block), axis=-1)
    # Some backends round the weights to bfloat16 before they sum a block.
    np.testing.assert_allclose(scores, pooled, rtol=2**-8 if rounded else 1e-4, atol=1e-7)
