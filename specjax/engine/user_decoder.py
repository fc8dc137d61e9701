"""A user's own `Decoder` and its weights, in the place of a preset."""

import dataclasses
import hashlib
import inspect
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh

from specjax.auto.one_of import AssigningSchedule
from specjax.calibration.results import Calibration
from specjax.core.decoder import Decoder
from specjax.core.drafter import Drafter
from specjax.core.part import Needs
from specjax.core.schedule import FixedLength
from specjax.core.state import networks_in
from specjax.engine.preset import Preset
from specjax.engine.settings import Settings
from specjax.kv.store import ResidentKV
from specjax.kv.streamed import StreamedKV
from specjax.models.config import ModelConfig
from specjax.models.parallel import REPLICATED
from specjax.models.quantize import QUANTIZATIONS
from specjax.networks.configs import TrainedConfig
from specjax.utils.arrays import describe
from specjax.utils.errors import SpecjaxError

DecoderLike: TypeAlias = Decoder | tuple[Decoder, Any] | Callable[..., Decoder | tuple[Decoder, Any]]

# These settings are arguments of the presets' own parts. A user gives them to the parts directly.
PRESET_SETTINGS = (
    *("method", "ngram_min", "ngram_max", "fit_bias", "refresh", "refresh_layer", "synchronized"),
    *("self_draft", "overlap", "draft_window"),
)
SPARSE_VERIFIER_SETTINGS = ("kv_budget", "kv_share", "calibration")
NUMBERS = (np.number, np.bool_)


class UserDecoder:
    """A user's decoder and weights. Engines that are given the same one share one copy on the devices.

    Args:
        given: A `Decoder`, a pair of one and its weights, or a function that returns either.
        config: The target's, which the function is given if it takes an argument.
        name: Its label in stats and tables. By default it is the function's name, or the drafter's.
    """

    def __init__(self, given: DecoderLike, config: ModelConfig, name: str | None = None) -> None:
        made: Any = given
        if callable(given) and not isinstance(given, type):
            name = name or getattr(given, "__name__", None)
            made = given(config) if takes_an_argument(given) else given()
        decoder, weights = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        if not isinstance(decoder, Decoder):
            remedy = "; wrap the drafter in Decoder(...)" * isinstance(decoder, Drafter)
            raise SpecjaxError(
                f"{name or 'decoder'} must be a Decoder, a pair of one and its weights, or a function that "
                f"returns either, but it gave {describe(made)}{remedy}"
            )
        self.name: str = name or type(decoder if decoder.drafter is None else decoder.drafter).__name__
        leaves, structure = jax.tree.flatten_with_path(weights)
        self.decoder = decoder
        self.weights = jax.tree.unflatten(structure, [self._as_array(*each) for each in leaves])
        if type(decoder.store) not in (ResidentKV, StreamedKV):
            raise SpecjaxError(f"an engine sizes the store itself, so {self.name} cannot bring its own class")
        self.code = b""  # the text of the files that define it, where they are known
        self._placed: dict[Mesh | None, Any] = {}

    def _as_array(self, path: Any, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        is_array = isinstance(leaf, np.ndarray | np.generic | numbers.Number)
        if not (is_array and any(jax.dtypes.issubdtype(np.asarray(leaf).dtype, kind) for kind in NUMBERS)):
            raise SpecjaxError(
                f"the weights of {self.name} must be NumPy or JAX arrays of numbers, "
                f"but weights{jax.tree_util.keystr(path)} is {describe(leaf)}"
            )
        return np.asarray(leaf)

    @property
    def preset(self) -> "UserPreset":
        def parts(settings: Settings, _: Calibration) -> Decoder:
            fixed = settings.draft_length
            schedule = self.decoder.schedule if fixed is None else FixedLength(fixed)
            return replace(self.decoder, schedule=schedule, store=ResidentKV())

        return UserPreset(self.name, parts, user=self)

    @property
    def needs(self) -> Needs:
        """What its parts declare, less a draft model or a trained drafter that is among its own weights."""
        configs, needs = [each.config for each in networks_in(self.weights)], self.decoder.needs
        if any(isinstance(config, ModelConfig) for config in configs):
            needs = replace(needs, draft_model=False)
        if any(isinstance(config, TrainedConfig) for config in configs):
            needs = replace(needs, trained=None)
        return needs

    def unused_settings(self, verifier: str | None) -> list[str]:
        """Returns the settings that would have no effect on this decoder."""
        unused = [*PRESET_SETTINGS, *(() if verifier == "dustin" else SPARSE_VERIFIER_SETTINGS)]
        if self.decoder.drafter is None or isinstance(self.decoder.schedule, AssigningSchedule):
            unused.append("draft_length")
        return unused

    def unused_rounding(self, settings: Mapping[str, Any]) -> list[str]:
        """Returns the settings that ask to round a drafter's weights, if it has none that can be."""
        has_weights = self.needs.draft_model or self.needs.self_drafts
        return [key for key in QUANTIZATIONS if settings.get(key) == "drafter" and not has_weights]

    def bytes_to_place(self, mesh: Mesh | None) -> int:
        """Returns the memory that `placed` has yet to take on each device."""
        leaves = [] if mesh in self._placed else jax.tree.leaves(self.weights)
        return sum(leaf.nbytes for leaf in leaves if not is_placed(leaf, mesh))

    def placed(self, mesh: Mesh | None) -> Any:
        """Returns the weights, whole on each device. Arrays that are already there keep their sharding."""

        def place(leaf: Any) -> jax.Array:
            if is_placed(leaf, mesh):
                return leaf
            if mesh is None:
                return jax.device_put(leaf, jax.local_devices()[0])
            return jax.device_put(leaf, jax.NamedSharding(mesh, REPLICATED))

        if mesh not in self._placed:
            self._placed[mesh] = jax.tree.map(place, self.weights)
        return self._placed[mesh]

    def digest(self) -> str:
        """Returns a hash of the decoder's code, of the fields of its parts and of every weight."""
        hashed = hashlib.sha256(self.code + re.sub(r" at 0x\w+", "", repr(self.decoder)).encode())
        for path, leaf in jax.tree.leaves_with_path(self.weights):
            is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            hashed.update(f"{jax.tree_util.keystr(path)} {leaf.dtype} {leaf.shape}".encode())
            hashed.update(np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes())
        return hashed.hexdigest()[:16]


@dataclasses.dataclass(frozen=True, kw_only=True)
class UserPreset(Preset):
    user: UserDecoder

    @property
    def needs(self) -> Needs:
        return self.user.needs

    def settings(self, **given: Any) -> Settings:
        """Refuses settings that cannot apply. A decoder's `StreamedKV` gives the defaults for streaming."""
        for key in self.user.unused_settings(given.get("verifier")):
            if given.get(key) is not None:
                raise SpecjaxError(f"{key} does not apply to {self.name}, a decoder of your own; leave it out")
        for key in self.user.unused_rounding(given):
            raise SpecjaxError(
                f"{key}=drafter rounds a --draft-model or a self-drafter's copy, "
                f"and {self.name} takes none; leave it out"
            )
        if isinstance(store := self.user.decoder.store, StreamedKV):
            streaming = {"offload": "always", "offload_chunk": store.chunk, "offload_tail": store.tail}
            streaming |= {"full_restore": store.restore, "page_size": self.user.decoder.page_size}
            streaming["zero_copy"] = "always" if store.zero_copy else "never"
            given = streaming | {key: value for key, value in given.items() if value is not None}
        return super().settings(**given)

    def refuses_window(self, settings: Settings) -> str:
        return "its parts have the windows that they were given"


def takes_an_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return True


def is_placed(leaf: Any, mesh: Mesh | None) -> bool:
    if not isinstance(leaf, jax.Array):
        return False
    return leaf.sharding.device_set == set(jax.local_devices()[:1] if mesh is None else mesh.devices.flat)
