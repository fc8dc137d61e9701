"""What the drafters that run a trained network on the target's hidden states have in common."""

from dataclasses import KW_ONLY, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.core.drafter import Drafter
from specjax.core.state import Params, Span
from specjax.drafters.model import LONGEST_WINDOW
from specjax.kv.capacity import Capacity
from specjax.kv.paged import PagedKV
from specjax.kv.scores import Reach
from specjax.kv.sizes import bytes_per_token, bytes_read
from specjax.models.parallel import TensorParallel
from specjax.models.transformer import Heads
from specjax.networks.configs import BlockConfig, EagleConfig
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import check_fields, option
from specjax.utils.structs import part
from specjax_kernels import Partial


@part
class FeatureDrafter(Drafter):
    """With a `window`, the network attends to no more than that many tokens before the newest."""

    _: KW_ONLY
    window: int = option(0, 0, LONGEST_WINDOW)
    method: ClassVar[str]
    description: ClassVar[str] = "the trained drafter"

    def __post_init__(self) -> None:
        check_fields(self, "window")

    def network(self, params: Params) -> Any:
        network = params.find(
            lambda each: (
                isinstance(each.config, BlockConfig | EagleConfig) and each.config.method == self.method
            )
        )
        if network is None:
            raise SpecjaxError(
                f"this drafter needs {self.method} weights: pass Params(target, load_drafter(...))"
            )
        if reason := network.config.misfit(params.target.config):
            raise SpecjaxError(f"the drafter does not fit the target: {reason}")
        return network

    def hidden_layers(self, params: Params) -> tuple[int, ...]:
        return self.network(params).config.feature_layers(params.target.config)

    def features(self, params: Params, span: Span) -> Float[Array, "rows width features"]:
        return jnp.concatenate([span.hidden_states[layer] for layer in self.hidden_layers(params)], axis=-1)

    def windows(self, params: Params) -> list[int | None]:
        """Returns how many tokens each attention sub-layer sees, or None for all."""
        sights = self.network(params).config.sights
        return [min(filter(None, (sight.window, self.window)), default=None) for sight in sights]

    def parallel(self, params: Params) -> TensorParallel:
        """Returns how the drafter's KV is sharded.

        Every device runs the whole network, but holds and reads only its share of the KV.
        """
        return TensorParallel(self.network(params).config.layers, params.target.parallel.mesh)

    def allocate(self, params: Params, capacity: Capacity) -> PagedKV:
        like = replace(params.target, parallel=self.parallel(params), kv_dtype=params.target.dtype)
        return PagedKV.allocate(like, capacity.drafter_pages, capacity.page_size)

    def attend(self, params: Params, kv: PagedKV, reach: Reach, layer: int, q: Heads) -> Partial:
        """Attends to the context with all heads. Call it inside `per_device`."""
        parallel, window = self.parallel(params), self.windows(params)[layer]
        slides = self.network(params).config.sights[layer].slides
        own = kv.attend(params.target.backend, layer, parallel.own_heads(q), reach, window, slides)
        return jax.tree.map(parallel.all_heads, own)

    def draft_ids(self, params: Params) -> Int[Array, " vocabulary"]:
        """Returns each of the target's ids in the drafter's vocabulary, or one past its end."""
        network = self.network(params)
        own = network.config.vocabulary
        ids = jnp.full(params.target.config.vocab_size, own, jnp.int32)
        return ids.at[network.target_ids].set(jnp.arange(own, dtype=jnp.int32))

    def bytes_read(self, params: Params, lengths: Int[Array, " batch"]) -> Float[Array, " batch"]:
        """Returns the bytes of KV that one pass of the network reads."""
        target, parallel = params.target, self.parallel(params)
        tokens = jnp.stack([lengths.clip(max=window) for window in self.windows(params)]).astype(jnp.float32)
        kv_dtype = target.dtype if self.needs.own_pages else target.kv_dtype
        return tokens.mean(0) * (bytes_per_token(parallel, kv_dtype) * parallel.devices)

    def keys_read(self, params: Params, lengths: Int[Array, " batch"]) -> Float[Array, " batch"]:
        """Returns `bytes_read` in tokens of the target's KV."""
        return self.bytes_read(params, lengths) / bytes_read(params.target, jnp.ones_like(lengths))


def over_target_ids(
    logits: Float[Array, "*rows own"], draft_ids: Int[Array, " vocabulary"]
) -> Float[Array, "*rows vocabulary"]:
    """A token outside the drafter's vocabulary is never drafted, but the target can still emit it."""
    return jnp.take(logits, draft_ids, axis=-1, mode="fill", fill_value=-jnp.inf)
