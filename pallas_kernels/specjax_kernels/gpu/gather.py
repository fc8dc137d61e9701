"""A gather in Pallas Triton. XLA's own would run on the host if its operand lay there."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Int, Shaped

from specjax_kernels.gpu.kernels import Ref
from specjax_kernels.indices import with_int32_indices
from specjax_kernels.tiles import pad_to

BLOCK = 32  # rows for each program


def gather_kernel(matrix: Ref, rows: Ref, out: Ref) -> None:
    wanted, columns = rows[...][:, None], jnp.arange(out.shape[1])[None]
    out[...] = triton.load(matrix.at[jnp.maximum(wanted, 0), columns], mask=wanted >= 0, other=0)


@with_int32_indices
def take_rows(
    matrix: Shaped[Array, "rows columns"], rows: Int[Array, "*taken"], interpret: bool
) -> Shaped[Array, "*taken columns"]:
    """A negative row gives zeros and reads nothing. The others must lie in the matrix."""
    padded, columns = pad_to(rows.ravel(), 0, BLOCK, -1), matrix.shape[1]
    taken = pl.pallas_call(
        gather_kernel,
        out_shape=jax.ShapeDtypeStruct((len(padded), columns), matrix.dtype),
        grid=(len(padded) // BLOCK,),
        in_specs=[pl.BlockSpec(), pl.BlockSpec((BLOCK,), lambda block: (block,))],
        out_specs=pl.BlockSpec((BLOCK, columns), lambda block: (block, 0)),
        compiler_params=triton.CompilerParams(),
        interpret=interpret,
        name="specjax_gather",
    )(matrix, padded)
    return taken[: rows.size].reshape(*rows.shape, columns)
