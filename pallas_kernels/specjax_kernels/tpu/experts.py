"""The Pallas TPU grouped matmul. A block is fetched when its index changes, so unused tiles read no weights."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from specjax_kernels.experts import EXPERT_COLUMNS, Tiles
from specjax_kernels.softmax import dot
from specjax_kernels.tpu.kernels import Ref

BLOCK_BYTES = 2 << 20  # of weights


def matmul(
    x: Float[Array, "tiles size depth"],
    weight: Float[Array, "all depth"],
    tiles: Tiles,
    count: int,
    interpret: pltpu.InterpretParams | bool,
) -> Float[Array, "tiles size columns"]:
    columns, depth = len(weight) // count, weight.shape[1]
    most = max(EXPERT_COLUMNS, BLOCK_BYTES // (depth * weight.dtype.itemsize))
    width = max(each for each in range(EXPERT_COLUMNS, most + 1, EXPERT_COLUMNS) if columns % each == 0)
    blocks = columns // width
    spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(blocks, len(x)),
        in_specs=[
            pl.BlockSpec((None, tiles.size, depth), lambda _, tile, *scalars: (tile, 0, 0)),
            pl.BlockSpec((width, depth), lambda block, tile, owners, _: (owners[tile] * blocks + block, 0)),
        ],
        out_specs=pl.BlockSpec((None, tiles.size, width), lambda block, tile, *scalars: (tile, 0, block)),
    )
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((*x.shape[:2], columns), jnp.float32),
        grid_spec=spec,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
        name="specjax_experts",
    )(tiles.owners, tiles.used[None], x.astype(weight.dtype), weight)


def kernel(owners: Ref, used: Ref, x: Ref, weight: Ref, out: Ref) -> None:
    @pl.when(pl.program_id(1) < used[0])
    def multiply() -> None:
        out[...] = dot(x[...], weight[...], 1)
