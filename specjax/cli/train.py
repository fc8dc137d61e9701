"""`specjax train`."""

from pathlib import Path
from typing import Annotated

import typer

from specjax.cli import options as shared
from specjax.utils.errors import require_extra
from specjax.utils.fields import check_keys, scalar_types


def train(
    context: typer.Context,
    method: Annotated[str, typer.Argument(metavar="hspec|dflash|memory", help="What to train.")],
    data: Annotated[
        list[str],
        typer.Option(metavar="PATH...", help="Prompts, chats or text: files, folders or hf://datasets/..."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The drafter's folder. A run there resumes.")],
    config: Annotated[Path | None, typer.Option(metavar="FILE.yaml", help="The recipe.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="HUB_ID_OR_DIR", help="The target; for memory, the draft model.")
    ] = None,
    assignments: shared.SetFlag = None,
) -> None:
    """Train a drafter or a memory adaptor, for use with --drafter."""
    require_extra("train", "matplotlib", "optax", "orbax")
    from specjax_train.recipes import RECIPES

    check_keys([method], RECIPES, "method to train")
    values = shared.gather_values(config, assignments, {"model": model}, scalar_types(RECIPES[method]))
    recipe = RECIPES[method](**values)
    from specjax_train.run import run

    # An option takes one value, so the files after the first arrive as extra arguments.
    run(method, recipe, [*data, *context.args], out)
