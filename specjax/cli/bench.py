"""`specjax bench`, which compares methods on one set of prompts and writes no files."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from specjax.cli import options as shared
from specjax.cli.comparison import open_dataset, open_methods, show
from specjax.engine.settings import Settings
from specjax.evaluation.grid import Grid
from specjax.evaluation.problems import Reader
from specjax.evaluation.summary import summarize
from specjax.utils.errors import SpecjaxError
from specjax.utils.progress import track

PROMPTS = Path(__file__).with_name("bench_prompts.jsonl")


def bench(
    model: shared.ModelFlag = None,
    draft_model: shared.DraftModelFlag = None,
    method: shared.MethodsFlag = None,
    drafter: shared.DrafterFlag = None,
    draft_length: shared.DraftLengthFlag = None,
    verifier: shared.VerifierFlag = None,
    kv_budget: shared.KvBudgetFlag = None,
    input_file: shared.InputFlag = None,
    max_tokens: Annotated[int | None, typer.Option(help="Most tokens a prompt (default 64).")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Rows decoded together (default 1).")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed passes over the prompts.")] = 3,
    dtype: shared.DtypeFlag = None,
    kv_dtype: shared.KvDtypeFlag = None,
    tensor_parallel: shared.TensorParallelFlag = None,
    prompt_cache: shared.PromptCacheFlag = None,
    config: shared.ConfigFlag = None,
    assignments: shared.SetFlag = None,
    as_json: shared.JsonFlag = False,
) -> None:
    """Time methods against plain decoding, on a few built-in prompts or your own."""
    flags = {key: value for key, value in locals().items() if key in shared.KEYS and key != "method"}
    options = shared.gather(config, assignments, flags)
    batch = Settings(**options.settings).batch_size
    shared.join(options)
    target, methods = open_methods(options, method or ())
    if kv_budget is not None and not any(each.is_sparse for each in methods.values()):
        raise SpecjaxError("--kv-budget is for sparse methods; name one with --method, or leave it out")

    reader = Reader({"max_tokens": 64} | options.defaults, templates={})
    data = open_dataset(str(input_file or PROMPTS), Path(), reader, target, limit=None)
    if input_file is None:
        data = replace(data, name="built-in prompts")
    grid = Grid(target, methods, [data], [batch], (), math.ceil(data.count / batch), repeats, is_steady=False)
    summary = summarize(track(grid.run(lambda _: True), "Timing", repeats))
    show(summary, as_json)
    if any("error" in row for row in summary):
        raise typer.Exit(1)
