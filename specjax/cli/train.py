"""`specjax train`."""

from pathlib import Path
from typing import Annotated

import typer

from specjax.cli import options as shared
from specjax.utils.errors import SpecjaxError, require_extra
from specjax.utils.fields import check_keys, scalar_types
from specjax.utils.hosts import join_hosts


def train(
    context: typer.Context,
    method: Annotated[str, typer.Argument(metavar="hspec|dflash|memory", help="What to train.")],
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH...", help="Prompts, chats or text: files, folders or hf://datasets/..."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The drafter's folder. A run there resumes.")
    ] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE.yaml", help="The recipe.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="HUB_ID_OR_DIR", help="The target; for memory, the draft model.")
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Compile a step and print its memory. It reads and writes no data."),
    ] = False,
    assignments: shared.SetFlag = None,
) -> None:
    """Train a drafter or a memory adaptor, for use with --drafter."""
    require_extra("train", "matplotlib", "optax", "orbax", "tensorboardX")
    from specjax_train.recipes import RECIPES

    check_keys([method], RECIPES, "method to train")
    if not (dry_run or (data and out)):
        raise SpecjaxError(f"{'--out' if data else '--data'} is missing; training needs --data and --out")
    keys = scalar_types(RECIPES[method]) | shared.HOST_KEYS
    values = shared.gather_values(config, assignments, {"model": model}, keys)
    hosts = {key: values.pop(key, None) for key in shared.HOST_KEYS}
    recipe = RECIPES[method](**values)
    join_hosts(**hosts)
    from specjax_train import run

    if dry_run:
        run.dry_run(method, recipe)
        return
    assert data and out
    # An option takes one value, so the files after the first arrive as extra arguments.
    run.run(method, recipe, [*data, *context.args], out, set(shared.assigned(assignments or (), keys)))
