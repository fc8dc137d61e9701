"""Random attention problems, and their answers in float64."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from specjax_kernels import Rows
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

    def poison(self, unread):
        """Puts NaN in the pool wherever `unread` [batch, kv_heads, context] holds."""
        live = np.arange(self.tokens.shape[2]) < self.rows.lengths[:, None, None]
        row, head, position = np.nonzero(np.broadcast_to(unread & live, self.tokens.shape[:3]))
        page, slot = np.divmod(position, self.pool.shape[2])
        self.pool[self.rows.table[row, page], head, slot] = np.nan

    def arguments(self, stored):
        return (
            jnp.asarray(self.q),
            to_stored(jnp.asarray(self.pool), stored),
            Rows(*map(jnp.asarray, self.rows)),
        )


def make_problem(shape, lengths, counts, seed, starts=None):
    random, batch = np.random.default_rng(seed), len(lengths)

    def normal(*size):
        return random.standard_normal(size).astype(jnp.dtype(shape.dtype)).astype(np.float32)

    table_width = shape.context // shape.page_size
    tokens = normal(batch, shape.kv_heads, shape.context, 2 * shape.dim)
    pool = np.full(
        (batch * table_width + 1, shape.kv_heads, shape.page_size, 2 * shape.dim), np.nan, np.float32
    )
    table = random.permutation(len(pool))[1:].reshape(batch, table_width)
    for row, length in enumerate(lengths):
        page, slot = np.divmod(np.arange(length), shape.page_size)
        pool[table[row, page], :, slot] = tokens[row, :, :length].swapaxes(0, 1)
        table[row, -(-length // shape.page_size) :] = random.choice([-1, 10**6])
    starts = np.subtract(lengths, counts) if starts is None else starts
    rows = Rows(*(np.asarray(each, np.int32) for each in (table, lengths, starts, counts)))
    return Problem(normal(batch, shape.width, shape.kv_heads * shape.group, shape.dim), tokens, pool, rows)


def visible_keys(problem):
    """[batch, width, context]"""
    rows, queries, keys = problem.rows, np.arange(problem.q.shape[1]), np.arange(problem.tokens.shape[2])
    causal = keys <= (rows.starts[:, None] + queries)[..., None]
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


def assert_matches(partial, expected, dtype):
    # Some backends round the softmax weights to the KV's dtype.
    np.testing.assert_allclose(partial.out, expected[0], atol=2e-5 if dtype == "float32" else 1e-2)
    np.testing.assert_allclose(partial.logsumexp, expected[1], atol=5e-5)
