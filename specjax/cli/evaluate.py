"""`specjax eval`."""

import dataclasses
import importlib.metadata
import importlib.util
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

from specjax.cli import options as shared
from specjax.cli.comparison import open_methods, show
from specjax.errors import SpecjaxError, require_extra
from specjax.evaluation.datasets import Dataset
from specjax.evaluation.grid import Grid, Key
from specjax.evaluation.journal import Journal
from specjax.evaluation.problems import Reader
from specjax.evaluation.summary import summarize
from specjax.fields import check_fields, option, scalar_types
from specjax.files import write_text
from specjax.models.json_files import read_json
from specjax.progress import counted, stderr_console


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    """An evaluation's own keys. A list may also be given as its one item."""

    data: Sequence[str] = ()
    methods: Sequence[str] = ()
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
            if most and not all(str(each).isdecimal() and 1 <= int(each) <= most for each in items):
                raise SpecjaxError(f"{name} must be whole numbers from 1 to {most}, not {given!r:.60}")
            if not (most or all(isinstance(each, str) and each.strip() for each in items)):
                raise SpecjaxError(f"{name} must be a list of texts, not {given!r:.60}")
            object.__setattr__(self, name, list(dict.fromkeys(map(int, items) if most else items)))
        if not self.data:
            raise SpecjaxError("no data was given; name a file, or `needle`, with --data")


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
    kv_budget: shared.KvBudgetFlag = None,
    dtype: shared.DtypeFlag = None,
    tensor_parallel: shared.TensorParallelFlag = None,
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
    grid, journal = make_grid(shared.sort_values(values), experiment), Journal(out)

    identity = {key: value for key, value in values.items() if key in shared.KEYS} | dataclasses.asdict(
        experiment
    )
    identity |= {"data_dir": None, "rows": [each.digest for each in grid.datasets]}
    with journal.writer(identity, describe_machine(), f"-{index}-of-{count}" * (count > 1)) as append:
        done = {
            Key.of(record)
            for record in journal.records()
            if not (retry and any("error" in trial for trial in record["trials"]))
        }

        def wanted(number: int, key: Key) -> bool:
            return number % count == index and key not in done

        total = sum(wanted(number, heat.key) for number, heat in enumerate(grid.heats()))
        for record in counted(grid.run(wanted), total, "Heats"):
            append(record)
    if publish(journal, as_json):
        raise typer.Exit(1)


def parse_shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)) or int(match[1]) >= int(match[2]):
        raise SpecjaxError(f"--shard takes I/N with I from 0 to N - 1, such as 0/4, not {text!r}")
    return int(match[1]), int(match[2])


def make_grid(options: shared.Options, experiment: Experiment) -> Grid:
    target, methods = open_methods(options, experiment.methods)
    if max(experiment.contexts, default=0) > (whole := target.config.context_length):
        raise SpecjaxError(f"a context is past the model's; give {whole} or less")
    folder = Path(experiment.data_dir).expanduser()
    templates = read_json(folder / experiment.templates) if experiment.templates else {}
    if not all(isinstance(each, str) and "{context}" in each for each in templates.values()):
        raise SpecjaxError(f"{experiment.templates} must give each task a text with {{context}} in it")
    reader = Reader(options.defaults, templates)
    datasets = [Dataset.open(name, folder, reader, target, experiment.limit) for name in experiment.data]
    batch_sizes = experiment.batch_sizes or [options.settings.get("batch_size", 1)]
    return Grid(
        target, methods, datasets, batch_sizes, experiment.contexts, experiment.waves, experiment.repeats
    )


def describe_machine() -> dict[str, str]:
    versions = {name: f"{name} {importlib.metadata.version(name)}" for name in ("specjax", "jax")}
    return {"devices": f"{jax.local_device_count()} x {jax.devices()[0].device_kind}", **versions}


def publish(journal: Journal, as_json: bool) -> bool:
    """From all shards so far. It says whether any cell failed."""
    from specjax.evaluation.report import render

    with journal.publishing():
        summary = summarize(journal.records())
        write_text(journal.folder / "summary.jsonl", "".join(json.dumps(row) + "\n" for row in summary))
        write_text(journal.folder / "report.html", render(journal.description(), summary, journal.records()))
    show(summary, as_json)
    stderr_console().print(f"specjax: wrote {journal.folder / 'report.html'}")
    return any("error" in row for row in summary)
