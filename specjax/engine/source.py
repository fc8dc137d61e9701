"""A model that a user has named. Its config and tokenizer are read at once, and its weights on demand."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from specjax.calibration.cache import Calibrator
from specjax.core.state import Params
from specjax.drafters.vocabulary import with_draft_vocabulary
from specjax.engine.compilation import enable_compilation_cache
from specjax.engine.rounding import Rounding
from specjax.engine.settings import Settings
from specjax.models.checkpoint import open_checkpoint
from specjax.models.load import parse_backend, parse_dtype, read_model, resolve_dtype, with_kv_dtype
from specjax.models.quantize import with_draft_weights
from specjax.models.transformer import Model
from specjax.networks.folder import DrafterFolder
from specjax.text.tokenizer import load_tokenizer
from specjax_kernels import Backend, Quantization


class Source:
    """A checkpoint and its tokenizer. Engines that are given the same `Source` share its weights."""

    def __init__(self, name: str | Path) -> None:
        self.checkpoint = open_checkpoint(name)
        self.config = self.checkpoint.config
        self.tokenizer = load_tokenizer(name)
        self._models: dict[tuple[str, int, Quantization | None, Quantization | None, Backend], Model] = {}

    def check_weights(self) -> None:
        """Downloads the weights if need be, and reads their headers."""
        self.checkpoint.open_weights()

    def unload(self) -> None:
        """Lets go of the loaded weights. An engine that uses them keeps them."""
        self._models.clear()

    def holds(
        self, settings: Settings, quantization: Quantization | None, copy: Quantization | None = None
    ) -> bool:
        """Whether `load` has these weights already, on any backend."""
        return any(
            key[:4] == (settings.dtype, settings.tensor_parallel, quantization, copy) for key in self._models
        )

    def load(
        self,
        settings: Settings,
        backend: Backend,
        quantization: Quantization | None = None,
        copy: Quantization | None = None,
    ) -> Model:
        """Returns the model, with `draft_weights` if a `copy` is asked for. Its other arrays are shared."""
        dtype, devices = resolve_dtype(settings.dtype, self.checkpoint, backend), settings.tensor_parallel
        if (key := (dtype.name, devices, quantization, copy, backend)) not in self._models:
            self._models[key] = (
                with_draft_weights(self.load(settings, backend, quantization), copy)
                if copy
                else read_model(self.checkpoint, dtype, backend, devices, quantization)
            )
        return self._models[key]


def as_source(model: str | Path | Source) -> Source:
    return model if isinstance(model, Source) else Source(model)


def common_backend(sources: Sequence[Source], settings: Settings, trained: DrafterFolder | None) -> Backend:
    configs = [*(source.config for source in sources), *(trained.config.attending if trained else ())]
    return parse_backend(settings.backend, configs, settings.page_size)


def with_dtype(settings: Settings, target: Source, backend: Backend) -> Settings:
    """Resolves `auto` by the target's checkpoint alone, since rounding a drafter cannot change the output."""
    return replace(settings, dtype=resolve_dtype(settings.dtype, target.checkpoint, backend).name)


def load_sources(
    sources: Sequence[Source],
    settings: Settings,
    rounding: Rounding = Rounding(),
    trained: DrafterFolder | None = None,
    own: Any = None,
) -> Params:
    """Loads the target and any draft model. A trained drafter belongs to the last of them.

    `own` are a user's weights, which are already on the devices.
    """
    for source in sources:
        source.check_weights()  # A damaged file is found before any slow step.
    enable_compilation_cache()
    backend = common_backend(sources, settings, trained)
    settings = with_dtype(settings, sources[0], backend)
    target = sources[0].load(settings, backend, rounding.target, rounding.copy)
    models = [with_kv_dtype(target, settings.kv_dtype)]
    models += [source.load(settings, backend, rounding.draft_model) for source in sources[1:]]
    if tokens := settings.draft_vocabulary:
        first = 0 if rounding.copy else 1
        models[first:] = [with_draft_vocabulary(model, tokens) for model in models[first:]]
    options = parse_dtype(settings.dtype), backend, settings.tensor_parallel
    return as_params(*models, trained and trained.read(sources[-1].checkpoint, *options), own)


def as_params(target: Model, *others: Any) -> Params:
    """Makes `Params` whose `drafter` holds the `others` that are not None: one as it is, or a tuple."""
    given = tuple(each for each in others if each is not None)
    return Params(target, given[0] if len(given) == 1 else given or None)


def make_calibrator(sources: Sequence[Source], params: Params, **options: Any) -> Calibrator:
    return Calibrator(
        params, sources[0].tokenizer, [source.checkpoint.fingerprint() for source in sources], **options
    )
