"""The `specjax` command."""

import importlib.metadata
import os
import sys
from typing import Annotated, NoReturn

import jax
import typer

from specjax.cli.bench import bench
from specjax.cli.calibrate import calibrate
from specjax.cli.doctor import doctor
from specjax.cli.environment import defaults
from specjax.cli.evaluate import evaluate
from specjax.cli.generate import generate
from specjax.cli.serve import serve
from specjax.cli.train import train
from specjax.utils.errors import SpecjaxError, one_line

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(generate)
app.command()(serve)
app.command(context_settings={"allow_extra_args": True})(train)
app.command("eval")(evaluate)
app.command()(bench)
app.command()(calibrate)
app.command()(doctor)


@app.callback(invoke_without_command=True)
def specjax(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Speculative decoding for long-context LLMs, in JAX."""
    if version or context.invoked_subcommand is None:
        typer.echo(importlib.metadata.version("specjax") if version else context.get_help())
        raise typer.Exit
    os.environ.update(defaults(os.environ, decodes=context.invoked_subcommand != "train"))


def fail(message: str) -> NoReturn:
    print("specjax:", one_line(message), file=sys.stderr)
    sys.exit(2)


def main(arguments: list[str] | None = None) -> NoReturn:
    """Runs the command. An error that the user can fix ends it with one line on stderr and status 2."""
    try:
        sys.exit(app(arguments, prog_name="specjax", standalone_mode=False))
    except SpecjaxError as error:
        fail(str(error))
    except typer.TyperException as error:
        fail(f"{error.format_message()} See --help.")
    except OSError as error:
        fail(str(error))
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            fail("out of memory; use a smaller model or --batch-size, or lower kv_tokens with --set")
        raise
