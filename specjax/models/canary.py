"""Notices arithmetic on a model's rounded matrices, whose arrays hold codes rather than weights.

`jax.tree.map` cannot be told which functions to refuse, and must go on moving such a model. So the model
carries two more leaves, of which one is a hash of the other. Whatever changes the codes also breaks that tie.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32

from specjax.utils.structs import pytree

MULTIPLIER = np.uint32(0x9E3779B9)


@pytree
class Canary:
    """An integer and a float, since a function may pass over the leaves of either kind."""

    word: UInt32[Array, " devices"]
    hashed: Float[Array, " devices"]

    @classmethod
    def of(cls, codes: list[Array]) -> "Canary":
        """Makes one device's canary. It depends on some codes, so that an average of two models breaks it."""
        total = sum(each.astype(jnp.uint32).sum(dtype=jnp.uint32) for each in codes)
        word = jnp.reshape(total | np.uint32(0x80000001), 1)  # No float32 can hold both end bits.
        return cls(word, _hash(word))

    @property
    def has_its_dtypes(self) -> bool:
        return (self.word.dtype, self.hashed.dtype) == (jnp.uint32, jnp.float32)

    @property
    def is_intact(self) -> Bool[Array, ""]:
        """With NumPy's arrays for leaves, this touches no device."""
        return (self.hashed == _hash(self.word)).all()


def _hash(word: UInt32[Array, " devices"]) -> Float[Array, " devices"]:
    return (((word * word + np.uint32(1)) * MULTIPLIER) >> np.uint32(8)).astype(np.float32)
