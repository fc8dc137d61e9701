"""Works out the memory that an engine's weights will take, from their shapes, before any of them is loaded."""

import dataclasses
import functools
from collections.abc import Sequence

import jax

from specjax.core.decoder import Decoder
from specjax.core.state import Params
from specjax.drafters.vocabulary import likely_head_bytes
from specjax.engine.rounding import Rounding
from specjax.engine.settings import Settings
from specjax.engine.sizing import MemoryBudget, measure_budget, running_bytes, state_bytes, tree_bytes
from specjax.engine.source import Source, as_params
from specjax.engine.user_decoder import UserDecoder
from specjax.models.abstract import abstract_model
from specjax.models.load import parse_dtype, with_kv_dtype
from specjax.models.parallel import TensorParallel, make_mesh
from specjax.models.quantize import refuses_copy, with_draft_weights
from specjax.models.sizes import draft_weight_bytes, weight_bytes
from specjax.networks.folder import DrafterFolder
from specjax.utils.errors import SpecjaxError
from specjax_kernels import Backend, Quantization


@dataclasses.dataclass(frozen=True)
class Footprint:
    sources: Sequence[Source]  # the target, and then any draft model
    trained: DrafterFolder | None
    own: UserDecoder | None
    rounding: Rounding
    backend: Backend
    context: int

    def __post_init__(self) -> None:
        if self.rounding.copy and (reason := refuses_copy(self.sources[0].config, self.rounding.copy)):
            raise SpecjaxError(f"{reason}; use a method that needs none, such as auto, draft or ngram")

    def budget(self, settings: Settings, decoder: Decoder) -> MemoryBudget:
        """Measures the memory that is left for KV."""
        dtype, rounding, own = parse_dtype(settings.dtype), self.rounding, self.own
        mesh, shares = make_mesh(settings.tensor_parallel), self._shares(settings)
        network = self.trained and self.trained.abstract(dtype)
        weights = tree_bytes(network) + (own.bytes_to_place(mesh) if own else 0)
        for source, quantization in set(
            zip(self.sources, (rounding.target, rounding.draft_model), strict=False)
        ):
            if not source.holds(settings, quantization):
                weights += weight_bytes(shares[source], quantization or dtype)
        for source in self.sources[1:]:
            weights += likely_head_bytes(
                shares[source], settings.draft_vocabulary, rounding.draft_model or dtype
            )
        copy = self.copy_bytes(settings, rounding.copy) if rounding.copy else 0
        params = self._shapes(settings, rounding.copy)
        return measure_budget(settings, decoder, params, self.backend, weights, self.context, copy)

    def cost_of_copy(self, settings: Settings, copy: Quantization, without: Decoder, with_it: Decoder) -> int:
        """Returns the bytes that a rounded copy adds, with the state and temporaries of its drafters."""

        def own_bytes(decoder: Decoder, params: Params) -> int:
            given = decoder, params, settings, self.context
            return state_bytes(*given) + running_bytes(*given, self.backend)

        before, after = (
            own_bytes(without, self._shapes(settings, None)),
            own_bytes(with_it, self._shapes(settings, copy)),
        )
        return self.copy_bytes(settings, copy) + max(0, after - before)

    def copy_bytes(self, settings: Settings, copy: Quantization) -> int:
        """Returns the memory that a rounded copy of the target has yet to take on each device."""
        target = self.sources[0]
        parallel = TensorParallel(target.checkpoint.known_config(), make_mesh(settings.tensor_parallel))
        layers = 0 if target.holds(settings, None, copy) else draft_weight_bytes(parallel, copy)
        return layers + likely_head_bytes(parallel, settings.draft_vocabulary, copy)

    def small_share(self, settings: Settings, copy: Quantization) -> float:
        """Returns the bytes of the last model, which is the draft model if there is one, over the copy's."""
        stored = self.rounding.draft_model or parse_dtype(settings.dtype)
        small, target = (TensorParallel(each.config) for each in (self.sources[-1], self.sources[0]))
        return weight_bytes(small, stored) / weight_bytes(target, copy)

    def _shares(self, settings: Settings) -> dict[Source, TensorParallel]:
        mesh = make_mesh(settings.tensor_parallel)
        return {source: TensorParallel(source.checkpoint.known_config(), mesh) for source in self.sources}

    def _shapes(self, settings: Settings, copy: Quantization | None) -> Params:
        dtype, shares = parse_dtype(settings.dtype), self._shares(settings)
        target, *others = (abstract_model(shares[source], dtype) for source in self.sources)
        if copy:
            target = jax.eval_shape(functools.partial(with_draft_weights, quantization=copy), target)
        network, own = self.trained and self.trained.abstract(dtype), self.own and self.own.weights
        return as_params(with_kv_dtype(target, settings.kv_dtype), *others, network, own)
