"""Plans the memory for one method at one batch and context, as an engine would. Nothing is allocated."""

import functools
from typing import Any, NamedTuple

from scripts.accelerators.jobs import DoesNotFit, planning
from scripts.accelerators.methods import METHODS
from scripts.accelerators.sizes import Batch, Pair, Sizes
from scripts.accelerators.weights import RandomSource, model_shapes
from scripts.common.random_models import trained_config, with_any_calibration
from specjax import Model
from specjax.engine.footprint import Footprint
from specjax.engine.plan import Plan, make_plan, settled
from specjax.engine.preset import UNMEASURED
from specjax.engine.presets import PRESETS
from specjax.engine.settings import Settings
from specjax.engine.sizing import MemoryBudget
from specjax.kv.tables import PageTables
from specjax.networks.configs import DrafterConfig
from specjax.networks.folder import DrafterFolder
from specjax_kernels import Backend


class Cell(NamedTuple):
    pair: Pair
    method: str  # a key of `METHODS`
    size: Batch

    @property
    def models(self) -> tuple[str, ...]:
        return self.pair[: 1 + PRESETS[METHODS[self.method].preset].needs.draft_model]

    def shapes(self, backend: Backend) -> list[Model]:
        return [model_shapes(name, backend) for name in self.models]


class RandomFolder(DrafterFolder):
    """A drafter that has only a config."""

    @functools.cached_property
    def stored_config(self) -> DrafterConfig:
        return self.config


def plan_cell(cell: Cell, room: int, chunk: int, backend: Backend) -> tuple[Plan, PageTables]:
    """Returns the plan, and pages for every row at once with `room` for more tokens, or raises `DoesNotFit`."""
    method, batch, context = METHODS[cell.method], cell.size.batch, cell.size.context + room
    own = {"batch_size": batch, "dtype": "bfloat16", "offload": "never", "offload_chunk": chunk}
    given = PRESETS[method.preset].settings(**own | method.settings)
    preset, sources = PRESETS[method.preset].with_long_copies(given), list(map(RandomSource, cell.models))
    no_files: Any = None
    config = trained_config(method.preset, cell.shapes(backend))
    trained = None if config is None else RandomFolder(no_files, config, cell.models[-1], None)
    footprint = Footprint(sources, trained, None, preset.rounding(given), backend, context)

    @functools.cache
    def measure(settings: Settings) -> MemoryBudget:
        return footprint.budget(settings, preset.build(settings, UNMEASURED))

    with planning():
        settings, budget = settled(preset, given, measure, context)
    plan = make_plan(preset.for_device(settings, budget, footprint), settings, budget, context)
    plan = with_any_calibration(plan, sources[0].config, sources[-1].config)
    allocator = plan.allocator()
    rows: list[Any] = [
        allocator.take(row, context) if allocator.could_hold(context) else None for row in range(batch)
    ]
    if any(each is None for each in rows):
        needed = batch * context * (budget.target_token + budget.drafter_token)
        on_host = f" and {budget.host / 1e9:.1f} GB on the host" * plan.streams_history
        raise DoesNotFit(
            f"its KV takes {needed / 1e9:.1f} GB, and the plan has {budget.device / 1e9:.1f} GB{on_host}"
        )
    return plan, PageTables.stacked(rows)


def longest_alike(cell: Cell, sizes: Sizes) -> Cell:
    """Lone requests of any length share the program for the longest, as they do in a server."""
    return cell._replace(size=max(sizes.alone)) if cell.size in sizes.alone else cell
