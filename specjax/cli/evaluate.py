"""`specjax eval`."""

import dataclasses
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from specjax.cli import options as shared
from specjax.cli.comparison import methods_called, open_dataset, open_methods, show, show_table
from specjax.engine.source import Source
from specjax.evaluation import migration
from specjax.evaluation.grid import Grid
from specjax.evaluation.identity import digests
from specjax.evaluation.journal import REPORT, SUMMARY, Journal
from specjax.evaluation.methods import Variant
from specjax.evaluation.problems import Reader
from specjax.evaluation.records import BASELINE, Key, Record
from specjax.evaluation.summary import summarize
from specjax.evaluation.table_files import TABLE_PATHS, TABLES
from specjax.evaluation.tables import OVER_BASELINE, Table, tabulate
from specjax.models.json_files import Json, read_json
from specjax.utils.errors import SpecjaxError, quoted, require_extra
from specjax.utils.fields import check_fields, option, scalar_types
from specjax.utils.progress import say, track


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    """An evaluation's own keys. A list may also be given as its one item."""

    data: Sequence[str] = ()
    methods: Sequence[str] = ()
    baseline: str = BASELINE
    batch_sizes: Sequence[int] = ()
    contexts: Sequence[int] = ()
    data_dir: str = "."
    templates: str | None = None
    limit: int | None = option(None, 1)
    waves: int = option(1, 1, 1024)
    repeats: int = option(1, 1, 1024)

    def __post_init__(self) -> None:
        check_fields(self)
        for name, most in {"data": 0, "methods": 0, "batch_sizes": 4096, "contexts": 2**24}.items():
            given = getattr(self, name)
            items: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
            if most and not all(is_count(each, most) for each in items):
                raise SpecjaxError(f"{name} must be whole numbers from 1 to {most}, not {quoted(given)}")
            if not (most or all(isinstance(each, str) and each.strip() for each in items)):
                raise SpecjaxError(f"{name} must be a list of texts, not {quoted(given)}")
            object.__setattr__(self, name, list(dict.fromkeys(map(int, items) if most else items)))
        if not self.data:
            raise SpecjaxError("no data was given; name a file, or `needle`, with --data")


def is_count(given: Any, most: int) -> bool:
    """Whether a value is a whole number from 1 to `most`.

    Only a scalar is turned into text, since YAML's aliases can make a short list vast.
    """
    is_digits = isinstance(given, int | str) and re.fullmatch(r"\d{1,9}", str(given))
    return bool(is_digits) and 1 <= int(given) <= most


KEYS = {**shared.KEYS, **scalar_types(Experiment)}


def evaluate(
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the results. Repeat the command to resume.")],
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="A file, a folder, hf://datasets/..., or needle. May repeat."),
    ] = None,
    model: shared.ModelFlag = None,
    draft_model: shared.DraftModelFlag = None,
    drafter: shared.DrafterFlag = None,
    methods: shared.MethodsFlag = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="METHOD", help="The tables also give ratios to this method.")
    ] = None,
    batch_sizes: Annotated[
        list[int] | None, typer.Option("--batch-size", help="May repeat (default 1).")
    ] = None,
    contexts: Annotated[
        list[int] | None, typer.Option("--context", metavar="TOKENS", help="For long prompts. May repeat.")
    ] = None,
    data_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where relative data paths start.")
    ] = None,
    limit: Annotated[int | None, typer.Option(help="Rows from each data set, evenly spread.")] = None,
    repeats: Annotated[int | None, typer.Option(help="Passes over the data (default 1).")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Default: the task's own, or 256.")] = None,
    draft_length: shared.DraftLengthFlag = None,
    verifier: shared.VerifierFlag = None,
    kv_budget: shared.KvBudgetFlag = None,
    dtype: shared.DtypeFlag = None,
    kv_dtype: shared.KvDtypeFlag = None,
    tensor_parallel: shared.TensorParallelFlag = None,
    prompt_cache: shared.PromptCacheFlag = None,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Run share I of N, counted from 0.")] = "0/1",
    retry: Annotated[bool, typer.Option("--retry", help="Run again where a method failed.")] = False,
    config: shared.ConfigFlag = None,
    assignments: shared.SetFlag = None,
    as_json: shared.JsonFlag = False,
) -> None:
    """Compare methods over data sets, batch sizes and context lengths, and write a report."""
    values = shared.gather_values(config, assignments, {k: v for k, v in locals().items() if k in KEYS}, KEYS)
    require_extra("eval", "matplotlib", "rouge", "jieba", "fuzzywuzzy", "pyarrow")
    if not values.keys().isdisjoint(shared.HOST_KEYS):
        raise SpecjaxError("an evaluation runs on one host; use --shard to share it among several")
    index, count = parse_shard(shard)
    experiment = Experiment(**{key: values[key] for key in scalar_types(Experiment) if key in values})
    journal = Journal(out)
    values = migration.defaults_of(journal.description()) | values
    options = shared.sort_values(values)
    target, variants = open_methods(options, experiment.methods)
    given = shared.assigned(assignments or (), KEYS)
    is_left_over = bool(methods or "methods" in given) and baseline is None and "baseline" not in given
    baseline = choose_baseline(experiment.baseline, variants, is_left_over)
    grid = make_grid(options, experiment, target, variants)
    keys = [batch.key for batch in grid.batches()]  # This makes every prompt, before anything is written.

    run = {key: value for key, value in values.items() if key in shared.KEYS} | dataclasses.asdict(experiment)
    run |= {"data_dir": None, **digests(grid)}
    del run["baseline"]  # It changes no result, so a finished run may be given another.
    description = journal.begin(run, lambda old: migration.upgrade_description(old, run, grid.datasets))
    with journal.writer(f"-{index}-of-{count}" * (count > 1)) as append:
        upgrade = migration.Upgrade.of(description, journal.records(), grid)
        # A run goes on with the methods that it began with, even if the default ones have since grown.
        if first := next(iter(upgrade.records(journal.records())), None):
            begun = {trial["method"] for trial in first["trials"]}
            grid = dataclasses.replace(grid, methods={k: v for k, v in grid.methods.items() if k in begun})
        done = {
            Key.of(record)
            for record in upgrade.records(journal.records())
            if not (retry and any("error" in trial for trial in record["trials"]))
        }
        wanted = set(keys[index::count]) - done
        for record in track(grid.run(wanted.__contains__), "Running batches", len(wanted)):
            append(record)
    summary, tables = publish(journal, description["run"], grid, upgrade, baseline)
    show(summary, as_json)
    for table in tables:
        if table.name == OVER_BASELINE and not as_json:
            show_table(table)
    say(f"wrote {out / REPORT}" + f", and CSV and LaTeX in {out / TABLES}" * bool(tables))
    if any("error" in row for row in summary):
        raise typer.Exit(1)


def parse_shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)) or int(match[1]) >= int(match[2]):
        raise SpecjaxError(f"--shard takes I/N with I from 0 to N - 1, such as 0/4, not {quoted(text)}")
    return int(match[1]), int(match[2])


def choose_baseline(name: str, labels: Collection[str], is_left_over: bool) -> str:
    """Returns the baseline's label. It `is_left_over` if it is a config's, whose methods were replaced."""
    if len(found := methods_called(name, labels)) == 1:
        return found[0]
    if is_left_over:
        say(f"ratios are to {BASELINE}, since the config's baseline {quoted(name)} names no single method")
        return BASELINE
    problem = "fits several methods" if found else "is not among the methods"
    raise SpecjaxError(
        f"baseline {quoted(name)} {problem}; give one of {', '.join(map(repr, found or labels))}"
    )


def make_grid(
    options: shared.Options, experiment: Experiment, target: Source, methods: Mapping[str, Variant]
) -> Grid:
    if max(experiment.contexts, default=0) > (whole := target.config.context_length):
        raise SpecjaxError(f"a context is past the model's; give {whole} or less")
    folder = Path(experiment.data_dir).expanduser()
    templates = read_json(folder / experiment.templates) if experiment.templates else {}
    if not all(isinstance(each, str) and "{context}" in each for each in templates.values()):
        raise SpecjaxError(f"{experiment.templates} must give each task a text with {{context}} in it")
    reader = Reader(options.defaults, templates)
    datasets = [open_dataset(name, folder, reader, target, experiment.limit) for name in experiment.data]
    batch_sizes = experiment.batch_sizes or [options.settings.get("batch_size", 1)]
    waves, repeats = experiment.waves, experiment.repeats
    return Grid(
        target, methods, datasets, batch_sizes, experiment.contexts, waves, repeats, is_steady=waves > 1
    )


def publish(
    journal: Journal, run: Json, grid: Grid, upgrade: migration.Upgrade, baseline: str
) -> tuple[list[Record], list[Table]]:
    """Writes the summary, the report, the plots and the tables, from all shards so far."""
    from specjax.evaluation.report import render

    def records() -> Iterator[Record]:
        return upgrade.records(journal.records())

    notes = [note for each in grid.datasets for note in each.notes]
    with journal.locked():  # The last shard to write has then read all of the others' results.
        summary = summarize(records())
        journal.write(SUMMARY, "".join(json.dumps(row) + "\n" for row in summary))
        tables = tabulate(summary, records, baseline)
        files = render(run, notes, summary, tables, records())
        for name, text in files.items():
            journal.write(name, text)
        for name in set(TABLE_PATHS) - files.keys():  # Ratios to an earlier baseline would now be out of date.
            journal.remove(name)
    return summary, tables
