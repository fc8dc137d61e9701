"""`specjax calibrate`."""

import itertools
from pathlib import Path
from typing import Annotated

import jax
import typer

from specjax.attention.heads import HeadIds
from specjax.calibration.answers import MOST_PROMPTS
from specjax.calibration.results import Calibration, check_destination, write_calibration
from specjax.cli import options as shared
from specjax.cli.output import write
from specjax.cli.rows import Row, read_requests
from specjax.engine.request import encode
from specjax.engine.rounding import Rounding
from specjax.engine.settings import Settings
from specjax.engine.source import Source, load_sources, make_calibrator
from specjax.text.tokenizer import check_same_tokens
from specjax.utils.errors import SpecjaxError

SHORTEST_INPUT, LONGEST_INPUT = 512, 2**20  # tokens


def calibrate(
    model: shared.ModelFlag = None,
    draft_model: Annotated[
        str | None, typer.Option(metavar="HUB_ID_OR_DIR", help="Also find this pair's heads for dustin.")
    ] = None,
    verifier: Annotated[
        str | None, typer.Option(metavar="NAME", help="dustin: also find the heads of the target alone.")
    ] = None,
    input_file: Annotated[
        str | None, typer.Option("--input", metavar="FILE", help="Rows of prompts, in place of generated ones.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the result here.")] = None,
    costs_only: Annotated[bool, typer.Option("--costs-only", help="Only time the target.")] = False,
    dtype: shared.DtypeFlag = None,
    kv_dtype: shared.KvDtypeFlag = None,
    tensor_parallel: shared.TensorParallelFlag = None,
    config: shared.ConfigFlag = None,
    assignments: shared.SetFlag = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Measure what the sparse methods need to know of these models here. Later runs use the result."""
    options = shared.gather(config, assignments, {k: v for k, v in locals().items() if k in shared.KEYS})
    settings = Settings(**options.settings)
    if input_file and costs_only:
        raise SpecjaxError("costs do not depend on prompts; leave out --input or --costs-only")
    if out:
        check_destination(out)
    rows = read_requests(input_file, options.defaults)[:MOST_PROMPTS] if input_file else []

    shared.join(options)
    sources = [Source(name) for name in (options.model, options.draft_model) if name]
    if options.draft_model:
        check_same_tokens(*(source.tokenizer for source in sources))
    prompts = [prompt_ids(row, sources[0]) for row in rows]
    rounding = Rounding.asked(settings) or Rounding()
    params = load_sources(sources, settings, rounding._replace(copy=None))
    calibrator = make_calibrator(sources, params, prompts=prompts, afresh=True)
    parts = [
        "costs",
        "refresh_layer",
        *(["retrieval"] if options.draft_model or settings.verifier == "dustin" else []),
    ]
    result = calibrator.complete(Calibration(), parts[:1] if costs_only else parts)
    write(result.to_json() if as_json else describe(result))
    if out and jax.process_index() == 0:
        write_calibration(out, result)


def prompt_ids(row: Row, source: Source) -> list[int]:
    try:
        if isinstance(row.request, SpecjaxError):
            raise row.request
        if (ids := encode(row.request, source.tokenizer, source.config.vocab_size, LONGEST_INPUT)) is None:
            raise SpecjaxError(f"the prompt has over {LONGEST_INPUT} tokens; shorten it")
        if len(ids) < (least := min(SHORTEST_INPUT, source.config.context_length // 2)):
            raise SpecjaxError(f"a prompt of {len(ids)} tokens says nothing of long ones; give {least} or more")
    except SpecjaxError as error:
        raise SpecjaxError(f"{row.place}: {error}") from error
    return ids


def describe(result: Calibration) -> str:
    lines = []
    if costs := result.costs:
        lines.append(
            f"A pass takes {1e3 * costs.per_pass:.3g} ms, plus {1e3 * costs.per_token:.3g} ms a token, "
            f"{1e9 * costs.per_key:.0f} ns a key and {1e9 * costs.per_pair:.1f} ns a pair of a query and a key."
            + " The first two overlap."
            * (costs.overlap > 1)
        )
    if result.refresh_layer is not None:
        lines.append(f"The refresh layer is {result.refresh_layer}.")
    if found := result.retrieval:
        lines.append(f"The target's retrieval heads: {by_layer(found.target_heads)}.")
        if found.draft_heads:
            lines.append(f"The draft model's: {by_layer(found.draft_heads)}.")
        drafts = f"The drafts fill {found.split:.1%} of the budget. " if found.draft_heads else ""
        lines.append(f"{drafts}Attention recovered: {found.recovery:.1%}.")
    return "\n".join(lines) + "\n"


def by_layer(heads: HeadIds) -> str:
    layers = itertools.groupby(heads, key=lambda pair: pair[0])
    return "; ".join(f"layer {at}, heads {' '.join(str(head) for _, head in pairs)}" for at, pairs in layers)
