"""The `specjax generate` command, which answers one prompt or a file of them."""

import contextlib
import functools
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from specjax.cli import options as shared
from specjax.cli.output import OrderedOutput, summary
from specjax.cli.rows import Row, checked, context_for, read_requests, with_room
from specjax.engine import Engine, Request
from specjax.engine.request import with_ids
from specjax.engine.source import Source
from specjax.utils.errors import RequestFailed, SpecjaxError
from specjax.utils.files import read_text
from specjax.utils.progress import Bar, stderr_console


def generate(
    prompt: Annotated[str | None, typer.Argument(help="The prompt, or - to read it from stdin.")] = None,
    model: shared.ModelFlag = None,
    input_file: shared.InputFlag = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    as_json: shared.JsonFlag = False,
    config: shared.ConfigFlag = None,
    assignments: shared.SetFlag = None,
    batch_size: Annotated[int | None, typer.Option(help="Rows decoded together (default up to 8).")] = None,
    method: shared.MethodFlag = None,
    draft_model: shared.DraftModelFlag = None,
    drafter: shared.DrafterFlag = None,
    draft_length: shared.DraftLengthFlag = None,
    verifier: shared.VerifierFlag = None,
    max_tokens: Annotated[int | None, typer.Option(help="Most tokens to generate (default 256).")] = None,
    temperature: Annotated[
        float | None, typer.Option(help="0 is greedy. Default: 0, or 1 with a filter.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(help="Keep the K likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Keep the likeliest tokens up to this mass.")] = None,
    min_p: Annotated[float | None, typer.Option(help="Drop tokens under this share of the top one.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(help="1 (default) is off.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="End before this text.")] = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past end-of-sequence.")] = False,
    json_schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Answer in JSON that fits it.")
    ] = None,
    generation_config: shared.GenerationConfigFlag = None,
    dtype: shared.DtypeFlag = None,
    kv_dtype: shared.KvDtypeFlag = None,
    kv_budget: shared.KvBudgetFlag = None,
    tensor_parallel: shared.TensorParallelFlag = None,
    prompt_cache: shared.PromptCacheFlag = None,
) -> None:
    """Generate text for a prompt, or for each row of a data file."""
    flags = {key: value for key, value in locals().items() if key in shared.KEYS and value is not False}
    if json_schema:
        flags["structured_outputs"] = {"json": read_text(json_schema)}
    options = shared.gather(config, assignments, flags)
    shared.check_method(options, kv_budget)
    rows = collect_rows(prompt, input_file, options.defaults)
    shared.join(options)
    options = shared.with_user_code(options, kv_budget)
    settings = {"batch_size": min(len(rows), shared.DEFAULT_BATCH)} | options.settings
    target = Source(options.model)
    small = target if options.draft_model == options.model else options.draft_model
    make_engine = functools.partial(
        Engine, target, draft_model=small, drafter=options.drafter, decoder=options.decoder, **settings
    )
    engine, is_batch = make_engine(), input_file is not None
    # Prompts are encoded before the plan, which may download the weights.
    rows = checked(rows, lambda request: with_ids(request, engine.setup.encode(request)), is_batch)
    if engine.setup.plan.streams_history and "max_context" not in settings:
        # The context decides how the KV budget is split between the target and the drafter.
        engine = make_engine(max_context=context_for(rows, target.config.context_length))
    rows = checked(rows, functools.partial(with_room, engine.setup.plan), is_batch)
    if run(engine, rows, as_json, is_batch) < len(rows):
        raise typer.Exit(1)


def collect_rows(prompt: str | None, input_file: str | None, defaults: dict[str, Any]) -> list[Row]:
    if input_file is not None and prompt is None:
        return read_requests(input_file, defaults)
    if input_file is not None or prompt is None:
        raise SpecjaxError("give exactly one of a prompt, - for standard input, and --input FILE")
    if prompt == "-":
        prompt = read_text(Path("-"), exact=bool(defaults.get("raw")))
        if not defaults.get("raw"):  # In a chat, the newline that ends a file is no part of the message.
            prompt = prompt.removesuffix("\n")
    return [Row("0", "the prompt", Request(prompt, **defaults))]


def run(engine: Engine, rows: Sequence[Row], as_json: bool, is_batch: bool) -> int:
    """Answers the rows, prints the answers, and returns how many rows were answered."""
    good = {index: row.request for index, row in enumerate(rows) if isinstance(row.request, Request)}
    indices, console, completions = list(good), stderr_console(), []
    if good:
        with console.status("Loading and compiling"):
            engine.warm_up(*good.values())
    output = OrderedOutput(rows, as_json)
    # A progress bar would garble text that streams to the same terminal.
    hidden = not console.is_terminal or sys.stdout.isatty()
    start = time.perf_counter()
    reported = contextlib.suppress(*[RequestFailed] * is_batch)  # A batch reports this error by row.
    with Bar("Generating", len(good), hidden=hidden) as bar, reported:
        for update in engine.stream(good.values()):
            if is_batch or not update.error:
                output.add(indices[update.index], update.text, update.completion or update.error)
            if update.completion:
                completions.append(update.completion)
                bar.advance()
    if completions:
        console.print(summary(completions, time.perf_counter() - start))
    return len(completions)
