"""Works out the memory that an engine's weights will take, from their shapes, before any of them is loaded."""

import dataclasses
import functools
from collections.abc import Sequence

import jax

from specjax.core.decoder import Decoder
from specjax.drafters.vocabulary import likely_head_bytes
from specjax.engine.rounding import Rounding
from specjax.engine.settings import Settings
from specjax.engine.sizing import MemoryBudget, measure_budget, tree_bytes
from specjax.engine.source import Source, as_params
from specjax.engine.user_decoder import UserDecoder
from specjax.models.abstract import abstract_model
from specjax.models.load import draft_weight_bytes, parse_dtype, weight_bytes, with_kv_dtype
from specjax.models.parallel import TensorParallel, make_mesh
from specjax.models.quantize import with_draft_weights
from specjax.networks.folder import DrafterFolder
from specjax_kernels import Quantization


@dataclasses.dataclass(frozen=True)
class Footprint:
    sources: Sequence[Source]  # the target, and then any draft model
    trained: DrafterFolder | None
    own: UserDecoder | None
    rounding: Rounding

    def budget(self, settings: Settings, decoder: Decoder, context: int) -> MemoryBudget:
        """Measures the memory that is left for KV."""
        dtype, mesh, rounding = parse_dtype(settings.dtype), make_mesh(settings.tensor_parallel), self.rounding
        shares = {source: TensorParallel(source.checkpoint.known_config(), mesh) for source in self.sources}
        network, own = self.trained and self.trained.abstract(dtype), self.own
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
        target, *others = (abstract_model(shares[source], dtype) for source in self.sources)
        if rounding.copy:
            target = jax.eval_shape(functools.partial(with_draft_weights, quantization=rounding.copy), target)
        params = as_params(with_kv_dtype(target, settings.kv_dtype), *others, network, own and own.weights)
        copy = self.copy_bytes(settings, rounding.copy) if rounding.copy else 0
        return measure_budget(settings, decoder, params, weights, context, copy)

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
