"""A trained drafter's folder: its config at once, and its weights when they are asked for."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from specjax.models.checkpoint import Checkpoint, open_checkpoint, weight_files
from specjax.models.digest import digest
from specjax.models.hub import ModelFiles, find_model
from specjax.models.json_files import Json, read_json, section
from specjax.models.load import check_dtype, parse_backend, read_model, resolve_dtype
from specjax.models.parallel import chosen_devices, make_mesh
from specjax.models.weights import read_headers
from specjax.networks.configs import DrafterConfig, EagleConfig
from specjax.networks.layout import OURS, parse_drafter
from specjax.utils.errors import SpecjaxError
from specjax.utils.progress import say
from specjax_kernels import Backend


@dataclass(frozen=True)
class DrafterFolder:
    files: ModelFiles
    config: DrafterConfig
    trained_on: str
    fingerprint: str | None  # of that model; drafters from elsewhere have none

    def check_shape(self, model: Checkpoint) -> None:
        if reason := self.config.misfit(model.config):
            raise SpecjaxError(
                f"{self.files.name} was trained on {self.trained_on:.200}, and does not fit {model.name}: "
                f"{reason}; use that model, or a drafter that was trained for this one"
            )

    def digest(self) -> str:
        """Returns a hash of the drafter's weights and config."""
        return digest(self.files, ["config.json"], weight_files(self.files))

    def abstract(self, dtype: jnp.dtype) -> Any:
        """Returns the drafter's network with shapes in the place of weights, for `jax.eval_shape`."""
        from specjax.networks.layers import Matrix, with_values

        def shape(_: str, variable: Any) -> jax.ShapeDtypeStruct:
            value = variable.get_value()
            return jax.ShapeDtypeStruct(value.shape, dtype if isinstance(variable, Matrix) else value.dtype)

        return with_values(self._abstract_network, shape)

    @functools.cached_property
    def _abstract_network(self) -> Any:
        from specjax.networks.tensors import abstract_network

        return abstract_network(self.stored_config)

    @functools.cached_property
    def stored_config(self) -> DrafterConfig:
        """Adds what only the weights tell, which downloads those of an EAGLE-3."""
        from specjax.networks.tensors import OWN_EMBEDDING

        if not isinstance(self.config, EagleConfig):
            return self.config
        return replace(self.config, has_embedding=OWN_EMBEDDING in read_headers(weight_files(self.files)))

    def read(self, model: Checkpoint, dtype: jnp.dtype, backend: Backend, devices: int | Mesh) -> Any:
        """Loads the drafter's network, whole on every device.

        `model` is the one that it was trained on, or a fine-tune of that.
        """
        from specjax.networks.tensors import StoredDrafter

        self.check_shape(model)
        stored = StoredDrafter(self.stored_config, weight_files(self.files), model.open_weights())
        is_same = (
            stored.shares_vocabulary() if self.fingerprint is None else self.fingerprint == model.fingerprint()
        )
        if not is_same:
            say(
                f"{self.files.name} was trained on {self.trained_on:.200}, whose weights differ from those of "
                f"{model.name}; the output is still exact, but fewer drafts may be accepted"
            )
        return stored.load(dtype, backend, make_mesh(devices))


def open_drafter(source: str | Path) -> DrafterFolder:
    files = find_model(source, "config.json")
    config = read_json(files.folder / "config.json")
    try:
        return DrafterFolder(files, parse_drafter(config), *origin(config))
    except SpecjaxError as error:
        raise SpecjaxError(f"In the config.json of {files.name}: {error}") from error


def origin(config: Json) -> tuple[str, str | None]:
    ours, verifier = section(config, OURS), section(section(config, "speculators_config"), "verifier")
    return str(ours.get("model") or verifier.get("name_or_path") or "another model"), ours.get("fingerprint")


def load_drafter(
    source: str | Path,
    model: str | Path,
    *,
    dtype: DTypeLike = "auto",
    backend: str = "auto",
    tensor_parallel: int = 1,
    mesh: Mesh | None = None,
) -> Any:
    """Loads a trained drafter, as the second argument of `Params`. Give it the options of `load_model` too.

    Args:
        source: A folder from `specjax train`, or a released EAGLE-3, DFlash or H-Spec drafter.
        model: The one that it was trained on: the target, or for a memory adaptor the draft model, which
            is then loaded with it. A fine-tune of it works too, and a model of other shapes is refused.
        dtype: As for `load_model`. "auto" takes what it gives for `model`, whose KV the drafter shares.
    """
    check_dtype(dtype)
    devices = chosen_devices(tensor_parallel, mesh)
    folder, checkpoint = open_drafter(source), open_checkpoint(model)
    folder.check_shape(checkpoint)
    kernels = parse_backend(backend, [checkpoint.config])
    options = resolve_dtype(dtype, checkpoint, kernels), kernels, devices
    network = folder.read(checkpoint, *options)
    return (read_model(checkpoint, *options), network) if folder.config.method == "memory" else network
