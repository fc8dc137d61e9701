"""The cost model: how long some work for a model takes. It follows ASPIRE's (arXiv:2609.17943)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.kv.sizes import bytes_per_token
from specjax.models.parallel import TensorParallel
from specjax.models.sizes import active_bytes, active_weights, routed_share
from specjax.utils.fields import check_fields, option
from specjax.utils.structs import part
from specjax_kernels import Quantization

Amount = Float[Array, "..."] | float

# The operations that a device does while it reads one byte: 5 to 11 as measured on two EPYC CPUs, and the
# published figure for an H100.
ON_A_CPU, ON_AN_ACCELERATOR = 6, 250
# The bytes that a device reads while one comes from the host: an estimate for a CPU, which only copies it, and
# an H100's published bandwidth over the 47 GB/s that was measured for such a link.
LINK_ON_A_CPU, LINK_ON_AN_ACCELERATOR = 3, 70
SCATTERED_ON_A_CPU = 2  # the time to read KV in runs of a few tokens, over that in whole pages; measured
SLOT_BYTES = 64  # read and written for each logit, by all the passes over it


class Work(NamedTuple):
    """An amount of work in forward passes, in units of the whole target model."""

    passes: Amount = 0.0  # reads of the weights, which a batch shares
    tokens: Amount = 0.0
    keys: Amount = 0.0  # tokens of KV read
    pairs: Amount = 0.0  # query-key pairs in attention
    slots: Amount = 0.0  # places for tokens in the compiled pass, live or not

    @classmethod
    def of_pass(cls, tokens: Amount, keys: Amount) -> "Work":
        return cls(1.0, tokens, keys, tokens * keys)

    def plus(self, other: "Work", times: Amount = 1.0) -> "Work":
        return Work(*(own + times * more for own, more in zip(self, other, strict=True)))

    def batched(self, rows: Amount) -> "Work":
        """Returns the work of `rows` such requests in one batch, which share each read of the weights."""
        return Work().plus(self, rows)._replace(passes=self.passes)


class Roofline(NamedTuple):
    """The time for one unit of each kind of `Work`.

    Reading the weights overlaps with the arithmetic on them. At an `overlap` of 1 the two times add up, and
    the higher it is, the nearer their total comes to the larger of them.
    """

    per_pass: Amount
    per_token: Amount
    per_key: Amount
    per_pair: Amount
    per_slot: Amount = 0.0
    overlap: int = 1
    # The share of a token's reading that is of experts, and the share of the experts that it chooses.
    routed: float = 0.0
    chosen: float = 1.0

    @classmethod
    def predicted(
        cls, parallel: TensorParallel, weight_dtype: DTypeLike | Quantization, kv_dtype: jnp.dtype
    ) -> "Roofline":
        """Estimates the rates from the model's shapes alone. The unit of time is one token's reading."""
        byte = 1 / active_bytes(parallel, weight_dtype)
        operation = byte / (ON_A_CPU if jax.default_backend() == "cpu" else ON_AN_ACCELERATOR)
        token, pair = 2 * active_weights(parallel) * operation, pair_operations(parallel) * operation
        slot = SLOT_BYTES * parallel.config.vocab_size * byte
        rates = cls(1.0, token, bytes_per_token(parallel, kv_dtype) * byte, pair, slot, overlap=5)
        if experts := parallel.config.experts:
            return rates._replace(routed=routed_share(parallel), chosen=experts.chosen / experts.count)
        return rates

    def reads(self, work: Work) -> Amount:
        """Returns the weights that the passes read. More tokens choose more experts, taken to be at random."""
        if not self.routed or self.chosen == 1:
            return work.passes
        touched = (1 - (1 - self.chosen) ** (work.tokens / (work.passes + 1e-12))) / self.chosen
        return work.passes * (1 - self.routed + self.routed * touched)

    def time(self, work: Work) -> Amount:
        reading, arithmetic = self.per_pass * self.reads(work), self.per_token * work.tokens
        # The small term keeps the gradient finite where there is no work.
        total = reading + arithmetic + 1e-12
        share = reading / total
        matmuls = total * (share**self.overlap + (1 - share) ** self.overlap) ** (1 / self.overlap)
        return matmuls + self.per_key * work.keys + self.per_pair * work.pairs + self.per_slot * work.slots


@part
class Costs:
    """Seconds for each pass, token run, token of KV read, and pair of a query and a key.

    `specjax calibrate` measures them. The defaults are predicted for an 8B model on an H100.
    """

    _: dataclasses.KW_ONLY
    per_pass: float = option(6e-3, 0, 1e6)
    per_token: float = option(2e-5, 0, 1e6)
    per_key: float = option(5e-8, 0, 1e6)
    per_pair: float = option(1e-9, 0, 1e6)
    overlap: int = option(1, 1, 16)  # See `Roofline`.

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def roofline(self) -> Roofline:
        return Roofline(self.per_pass, self.per_token, self.per_key, self.per_pair, overlap=self.overlap)


def link_work(tokens: Array) -> Work:
    """Returns the work that bringing this many tokens of KV from the host adds to reading them."""
    reads = LINK_ON_A_CPU if jax.default_backend() == "cpu" else LINK_ON_AN_ACCELERATOR
    return Work(keys=reads * tokens.astype(jnp.float32))


def scattered(work: Work) -> Work:
    """Returns the same work, for keys that lie in short runs."""
    return work._replace(keys=SCATTERED_ON_A_CPU * work.keys) if jax.default_backend() == "cpu" else work


def pair_operations(parallel: TensorParallel) -> int:
    """Returns the operations that one query-key pair costs a device.

    They are two products, and half as much again for the softmax.
    """
    return 6 * parallel.config.num_layers * parallel.heads()[0].size * parallel.config.head_dim
