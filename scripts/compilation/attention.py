"""Compiles attention with int8 KV and with scores at real models' sizes, and checks how rounds select keys."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scripts.common.random_models import MODELS
from scripts.compilation import hlo
from scripts.compilation.cases import BATCH, CONTEXT
from scripts.compilation.matmuls import widens
from scripts.compilation.results import Row
from scripts.compilation.virtual_devices import Program, VirtualDevices
from specjax_kernels import PAGE_SIZE, Backend, Partial, Pool, Rows, Scoring


class Attention(NamedTuple):
    model: str
    kv_dtype: str
    width: int
    scoring: Scoring | None = None
    selected: int | None = None  # tokens for each head
    run: int | None = None  # tokens, if the rows have offsets


BY_BLOCK, BY_TOKEN = Scoring(jnp.sum, 8), Scoring(jnp.max)
ATTENTIONS = {
    "int8, 1 query": Attention("Qwen3-8B", "int8", 1),
    "int8, selected": Attention("Qwen3-8B", "int8", 1, selected=CONTEXT // 10),
    "int8, 33 queries, sums": Attention("Qwen3-8B", "int8", 33, BY_BLOCK),
    "int8, SmolLM3, 5 queries, sums": Attention("SmolLM3-3B", "int8", 5, BY_BLOCK),
    "int8, SmolLM3, packed, maxima": Attention("SmolLM3-3B", "int8", 8, BY_TOKEN, run=2 * BATCH + 8),
    "33 queries, sums": Attention("Qwen3-8B", "bfloat16", 33, BY_BLOCK),
}


def shapes(case: Attention) -> tuple[Any, Pool, Rows, Any]:
    def array(dtype: str, *shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))

    config, per_row, pages = MODELS[case.model], array("int32", BATCH), CONTEXT // PAGE_SIZE
    slots = BATCH * pages, config.num_kv_heads, PAGE_SIZE
    scales = array("float32", *slots, 2) if case.kv_dtype == "int8" else None
    offsets = per_row if case.run else None
    return (
        array("float32", case.run or BATCH * case.width, config.num_heads, config.head_dim),
        Pool(array(case.kv_dtype, *slots, 2 * config.head_dim), scales),
        Rows(array("int32", BATCH, pages), per_row, per_row, per_row, case.width, offsets),
        case.selected and array("int32", BATCH, config.num_kv_heads, case.selected),
    )


def check_attention(devices: VirtualDevices) -> Iterator[Row]:
    def attend(scoring: Scoring | None, q: jax.Array, pool: Pool, rows: Rows, selected: Any) -> Partial:
        return devices.backend.attend(q, pool, rows, selected=selected, scores=scoring)

    for label, case in ATTENTIONS.items():
        q, pool, rows, selected = shapes(case)
        program, figures = devices.compile_on_each(
            functools.partial(attend, case.scoring), q, pool, rows, selected
        )
        read = pool.pages.size if selected is None else selected.size * pool.pages.shape[-1]
        faults = {
            # A TPU gathers the selected tokens, but as they are stored.
            "widens the KV": widens(devices, program, read, 2),
            "reads keys twice": hlo.count_calls(program.text, "attention", "token_scores") != 1,
        }
        yield Row(f"attention, {label}", figures, faults)
    scores, per_row = jax.ShapeDtypeStruct((BATCH, CONTEXT), jnp.float32), rows.lengths
    select = functools.partial(Backend().top_positions, size=CONTEXT // 10)
    program, figures = devices.compile_on_each(select, scores, per_row, per_row)
    seen = CONTEXT in hlo.sorted_lengths(program.text)
    yield Row("selection, reference, must sort", figures, {"the check sees no sort": not seen})


def selection_faults(method: str, program: Program) -> dict[str, bool]:
    """Checks a round of a method that selects keys. Sampling sorts only rows of under 1,024 weights."""
    if method not in ("sparsespec-l", "aspire", "dustin"):
        return {}
    faults = {"sorts scores": any(CONTEXT // 16 <= n <= 2 * CONTEXT for n in hlo.sorted_lengths(program.text))}
    second_passes = hlo.count_calls(program.text, "token_scores")
    if method == "sparsespec-l":
        faults["reads keys twice"] = second_passes > 0
    if method == "dustin":  # It scores with queries that it saved.
        faults["the check sees no second pass"] = second_passes == 0
    return faults
