"""Gathers options from a config file, `--set` and flags, each overriding the one before."""

import dataclasses
import os
import re
import shlex
import statistics
import sys
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import jax
import typer
import yaml

from specjax.cli.user_code import Importer, names_code
from specjax.engine.presets import PRESETS, choose_preset
from specjax.engine.request import PROMPT_FIELDS, Request
from specjax.engine.settings import Settings
from specjax.engine.user_decoder import UserDecoder
from specjax.models.checkpoint import open_checkpoint
from specjax.networks.folder import open_drafter
from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.fields import check_keys, scalar_types
from specjax.utils.files import parse, read_text
from specjax.utils.hosts import join_hosts

CONFIG_VERSION = 1
LONGEST_CONFIG = 1 << 21  # characters
DEFAULT_BATCH = 8
REQUEST_KEYS = {name: kind for name, kind in scalar_types(Request).items() if name not in PROMPT_FIELDS}
SETTING_KEYS = scalar_types(Settings)
HOST_KEYS = {"coordinator": str, "num_processes": int, "process_id": int}
Keys = Mapping[str, type | None]
MODEL_KEYS = dict.fromkeys(["model", "draft_model", "drafter", "generation_config"], str)
KEYS: Keys = {**MODEL_KEYS, **HOST_KEYS, **SETTING_KEYS, **REQUEST_KEYS}
NULLS = ("", "null", "~")
SIZE = re.compile(r"(\d+\.?\d*(?:e\d\d?)?) ?(?:([kMGT])(i?)B)?")  # such as 8e9, 8GB or 7.5 GiB
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

# Flags that more than one command takes.
ModelFlag = Annotated[str | None, typer.Option(metavar="HUB_ID_OR_DIR", help="The target model.")]
DraftModelFlag = Annotated[
    str | None, typer.Option(metavar="HUB_ID_OR_DIR", help="A smaller model with the same tokenizer.")
]
DrafterFlag = Annotated[
    str | None, typer.Option(metavar="HUB_ID_OR_DIR", help="A trained drafter, or a memory adaptor.")
]
MethodFlag = Annotated[
    str | None, typer.Option(metavar="NAME", help=f"{', '.join(PRESETS)}, or MODULE:NAME for your own.")
]
VerifierFlag = Annotated[
    str | None, typer.Option(metavar="NAME", help="full, or dustin, which reads a few tokens and is lossy.")
]
MethodsFlag = Annotated[
    list[str] | None,
    typer.Option(
        "--method",
        metavar="'NAME [KEY=VALUE]...'",
        help="A preset or MODULE:NAME. May repeat. Default: all but the sparse presets.",
    ),
]
DraftLengthFlag = Annotated[int | None, typer.Option(metavar="K", help="Fixes the drafts a round.")]
KvBudgetFlag = Annotated[int | None, typer.Option(metavar="TOKENS", help="Tokens that a sparse method reads.")]
DtypeFlag = Annotated[
    str | None, typer.Option(help="auto (default: the checkpoint's), bfloat16, float16 or float32.")
]
KvDtypeFlag = Annotated[
    str | None, typer.Option(help="auto (default: the dtype), or int8, which halves 16-bit KV and is lossy.")
]
TensorParallelFlag = Annotated[int | None, typer.Option(metavar="N", help="Devices to split the models over.")]
PromptCacheFlag = Annotated[
    str | None, typer.Option(metavar="DIR", help="Keeps the KV of prompts there, for later runs.")
]
GenerationConfigFlag = Annotated[
    str | None, typer.Option(help="auto takes the model's own sampling defaults. Default: none.")
]
InputFlag = Annotated[
    str | None,
    typer.Option("--input", metavar="PATH", help="Rows of prompts: a file, a folder, hf://datasets/..., or -."),
]
ConfigFlag = Annotated[Path | None, typer.Option(metavar="FILE.yaml", help="Settings and defaults.")]
SetFlag = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any config key.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object a row.")]


@dataclasses.dataclass(frozen=True)
class Options:
    model: str
    draft_model: str | None
    drafter: str | None
    settings: dict[str, Any]
    defaults: dict[str, Any]  # for each request
    hosts: dict[str, Any]
    decoder: UserDecoder | None = None  # once `with_user_code` has imported it

    @property
    def trained_for(self) -> str | None:
        return None if self.drafter is None else open_drafter(self.drafter).config.method


def assigned(assignments: Sequence[str], keys: Keys) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise SpecjaxError(f"expected KEY=VALUE, not {quoted(assignment)}")
        values |= typed({key.strip(): parse_assigned(text)}, keys)
    return values


def gather_values(
    config: Path | None, assignments: Sequence[str] | None, flags: Mapping[str, Any], keys: Keys
) -> dict[str, Any]:
    values = read_config(config, keys) if config else {}
    refuse_code(values, config)
    values |= assigned(assignments or (), keys)
    values |= {key: value for key, value in flags.items() if value is not None}
    values = {key: value for key, value in values.items() if value is not None}
    if "model" not in values:
        raise SpecjaxError("no model was given; name a hub id or a folder with --model")
    return values


def refuse_code(values: Mapping[str, Any], config: Path | None) -> None:
    """Refuses a config file that names code. People share such files as data, so one must never run any."""
    methods = values.get("methods")
    labels = [values.get("method"), *(methods if isinstance(methods, list) else [methods])]
    names = [split_label(each)[0] for each in labels if isinstance(each, str) and ":" in each]
    for name in filter(names_code, [values.get("method"), *names]):
        raise SpecjaxError(f"{config}: only the command line may name code; give {quoted(name)} with --method")


def split_label(label: str) -> tuple[str, list[str]]:
    """Splits a method of `bench` or `eval` into its name and its own assignments."""
    try:
        name, *assignments = shlex.split(label)
    except ValueError as error:
        raise SpecjaxError(f"a method is NAME, or 'NAME KEY=VALUE ...', not {quoted(label)}") from error
    return name, assignments


def gather(config: Path | None, assignments: Sequence[str] | None, flags: Mapping[str, Any]) -> Options:
    return sort_values(gather_values(config, assignments, flags, KEYS))


def sort_values(values: Mapping[str, Any]) -> Options:
    defaults = {key: value for key, value in values.items() if key in REQUEST_KEYS}
    check_keys([source := values.get("generation_config", "none")], ("auto", "none"), "generation_config")
    if source == "auto":
        defaults = open_checkpoint(values["model"]).sampling_defaults() | defaults
    if isinstance(variables := defaults.get("chat_template_kwargs"), dict):  # A file's values are all text.
        flags = {key: value == "true" for key, value in variables.items() if value in ("true", "false")}
        defaults["chat_template_kwargs"] = variables | flags
    Request("check the defaults once, not on each row", **defaults)
    settings = {key: value for key, value in values.items() if key in SETTING_KEYS}
    return Options(
        values["model"],
        values.get("draft_model"),
        values.get("drafter"),
        settings,
        defaults,
        {key: values.get(key) for key in HOST_KEYS},
    )


def check_method(options: Options, kv_budget_flag: int | None) -> None:
    """Refuses or reports the flags that the method would leave unused. Code is checked once it is imported."""
    if names_code(options.settings.get("method")):
        return
    settings = Settings(**options.settings)
    preset = choose_preset(settings, options.draft_model is not None, options.trained_for, options.decoder)
    if kv_budget_flag is not None and not preset.uses_kv_budget(settings):
        raise SpecjaxError(f"method {preset.name!r} does not use --kv-budget; leave it out")
    if options.draft_model and not preset.needs.draft_model:
        print(f"specjax: method {preset.name!r} does not use the draft model", file=sys.stderr)


def with_user_code(options: Options, kv_budget_flag: int | None) -> Options:
    """Turns a method MODULE:NAME into a decoder. That code may start JAX, so hosts must have joined first."""
    settings = dict(options.settings)
    if not names_code(method := settings.pop("method", None)):
        return options
    decoder = Importer().decoder(method, open_checkpoint(options.model).config)
    options = dataclasses.replace(options, settings=settings, decoder=decoder)
    check_method(options, kv_budget_flag)
    return options


def join(options: Options) -> None:
    """Joins the other hosts, if any. All compute the same results, and only the first prints them."""
    join_hosts(**options.hosts)
    if jax.process_count() == 1:
        return
    sys.stdout.flush()
    results = os.dup(sys.stdout.fileno()) if jax.process_index() == 0 else os.open(os.devnull, os.O_WRONLY)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The CPU's collectives log to standard output.
    sys.stdout = os.fdopen(results, "w", encoding="utf-8")


class TextLoader(yaml.BaseLoader):
    """Loads YAML scalars as text, for their keys to convert. So `stop: no` and `top_p: 1e-3` both work."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in NULLS else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.YAMLError(
                f"{quoted(statistics.mode(key.value for key, _ in node.value))} is given twice"
            )
        return mapping


def read_config(path: Path, keys: Keys) -> dict[str, Any]:
    if len(text := read_text(path)) > LONGEST_CONFIG:
        raise SpecjaxError(f"{path} has over {LONGEST_CONFIG:,} characters, so it is no config; check the path")
    try:
        values = yaml.load(text, TextLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise SpecjaxError(f"{path} is not valid YAML: {error}; correct it") from error
    try:
        if not isinstance(values, dict):
            raise SpecjaxError("expected lines of `key: value`")
        for key, value in values.items():
            require_flat(key, value)
        version = values.pop("version", None) or str(CONFIG_VERSION)
        if convert("version", version, float) != CONFIG_VERSION:
            raise SpecjaxError(
                f"this specjax reads config version {CONFIG_VERSION}, not {quoted(version)}; upgrade it"
            )
        return typed(values, keys)
    except SpecjaxError as error:
        raise SpecjaxError(f"{path}: {error}") from error


def require_flat(key: str, value: Any) -> None:
    """Refuses nested values, since YAML's aliases can expand a few hundred bytes into gigabytes."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    if any(isinstance(each, list | dict) for each in items):
        raise SpecjaxError(f"{quoted(key)} holds a list or a mapping inside another, which no key takes")


def parse_assigned(text: str) -> Any:
    """Returns the text as it was typed, unless it is null, a JSON list or a JSON object."""
    if text.startswith(("[", "{")) and isinstance(items := parse(text), list | dict):
        return items
    return None if text in NULLS else text


def typed(values: Mapping[str, Any], keys: Keys) -> dict[str, Any]:
    values = {str(key).replace("-", "_"): value for key, value in values.items()}
    check_keys(values, keys, "config key")
    return {key: convert(key, value, keys[key]) for key, value in values.items()}


def convert(key: str, value: Any, kind: type | None) -> Any:
    """Converts text to the key's type. Text that does not convert is left for the key's check to refuse."""
    if not isinstance(value, str):
        if kind is not None and value is not None:
            raise SpecjaxError(f"{key} takes one value, not a list or a mapping")
        return value
    if kind is bool:
        return BOOLEANS.get(value.lower(), value)
    if key.endswith("_bytes") and (size := SIZE.fullmatch(value)):
        return int(Decimal(size[1]) * (1024 if size[3] else 1000) ** " kMGT".index(size[2] or " "))
    try:
        return value if kind is None else kind(value.removesuffix(".0") if kind is int else value)
    except ValueError:
        return value
