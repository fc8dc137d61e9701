"""Converts between a network's variables and the tensors of its checkpoint."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from flax import nnx

from specjax.models.parallel import REPLICATED
from specjax.models.weights import EMBEDDING, HEAD, Weights, check_headers, read_block, read_headers
from specjax.networks.block import BlockNetwork
from specjax.networks.configs import BlockConfig, DrafterConfig, EagleConfig, MemoryConfig
from specjax.networks.eagle import EagleNetwork
from specjax.networks.layers import for_decoding, variables
from specjax.networks.layout import stored_name
from specjax.networks.slots import Adaptor
from specjax.utils.errors import SpecjaxError
from specjax_kernels import Backend

OWN_EMBEDDING, OWN_HEAD, MASK = "embed_tokens.weight", "lm_head.weight", "mask_embedding"
# These tensors are only for training, or repeat what `d2t` says.
UNUSED = ("t2d", "confidence_head.", "verifier_")
SAMPLE = slice(256)


def make_network(config: DrafterConfig, seed: int = 0) -> Any:
    rngs = nnx.Rngs(seed)
    if isinstance(config, EagleConfig):
        return EagleNetwork(config, rngs)
    return Adaptor(config, rngs) if isinstance(config, MemoryConfig) else BlockNetwork(config, rngs)


def abstract_network(config: DrafterConfig) -> Any:
    return jax.eval_shape(lambda: make_network(config))


def count_weights(config: DrafterConfig) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(abstract_network(config)))


def to_tensors(network: Any, model: Weights) -> dict[str, np.ndarray]:
    """Returns the tensors to save in a checkpoint.

    They include a copy of the target's embedding, which other engines expect.
    """
    config = network.config
    tensors = {stored_name(config, name): np.array(each.get_value()) for name, each in variables(network)}
    if isinstance(config, MemoryConfig):
        return tensors
    tensors[OWN_EMBEDDING] = np.array(model.read(EMBEDDING))
    tensors[OWN_EMBEDDING][config.mask_token] = tensors.pop(MASK)
    offsets = tensors.pop("d2t").astype(np.int64)
    if config.vocabulary < config.layers.vocab_size:
        ids = np.arange(config.vocabulary) + offsets
        tensors |= {"d2t": offsets, "t2d": np.isin(np.arange(config.layers.vocab_size), ids)}
    return tensors


class StoredDrafter:
    """A drafter's safetensors files, checked against its config.

    Tensors that a checkpoint may leave out come from its model's weights.
    """

    def __init__(self, config: DrafterConfig, paths: Sequence[Path], model: Weights) -> None:
        self._config, self._model, self._network = config, model, abstract_network(config)
        self._headers = {
            name: each for name, each in read_headers(paths).items() if not name.startswith(UNUSED)
        }
        # EAGLE-3's one layer has either name, in any of its layouts.
        self._layer = (
            "layers.0." if any(name.startswith("layers.0.") for name in self._headers) else "midlayer."
        )
        shapes = {self._stored(name): each.get_value().shape for name, each in variables(self._network)}
        if not isinstance(config, MemoryConfig):
            self._ids, layers = self._read_ids(config, paths[0].parent), config.layers
            shapes[OWN_EMBEDDING] = layers.vocab_size, layers.hidden_size
            shapes[OWN_HEAD] = config.vocabulary, layers.hidden_size
            optional = {OWN_EMBEDDING, OWN_HEAD} if layers.hidden_size == model.config.hidden_size else set()
            absent = {MASK, "d2t", *(optional - self._headers.keys())}
            shapes = {name: shape for name, shape in shapes.items() if name not in absent}
        check_headers(self._headers, shapes, paths[0].parent)

    def shares_vocabulary(self) -> bool:
        """Tells whether the drafter was trained on this model's vocabulary.

        A block drafter's embedding and head are frozen copies of the model's, so a few rows are enough.
        Other drafters have no such copies.
        """
        if not isinstance(self._config, BlockConfig):
            return True
        copies = (
            (OWN_EMBEDDING, EMBEDDING, np.arange(self._config.layers.vocab_size)),
            (OWN_HEAD, HEAD, self._ids),
        )
        for own, theirs, ids in (each for each in copies if each[0] in self._headers):
            rows = read_block(self._headers[own], SAMPLE), self._model.read_rows(theirs, ids[SAMPLE])
            same = np.equal(*(each.astype(ml_dtypes.bfloat16) for each in rows)).all(-1)
            if not (same | (ids[SAMPLE] == self._config.mask_token)).all():
                return False
        return True

    def load(self, dtype: jnp.dtype, backend: Backend, mesh: jax.sharding.Mesh | None) -> Any:
        network = for_decoding(self._network, self._read, backend, dtype)
        if mesh is None:
            return jax.device_put(network, may_alias=True)
        everywhere = jax.NamedSharding(mesh, REPLICATED)
        return jax.tree.map(lambda leaf: jax.make_array_from_process_local_data(everywhere, leaf), network)

    def _stored(self, name: str) -> str:
        return stored_name(self._config, name).replace("midlayer.", self._layer)

    def _read(self, name: str) -> np.ndarray:
        if (stored := self._stored(name)) in self._headers:
            return read_block(self._headers[stored])
        if name == MASK:
            assert isinstance(self._config, BlockConfig)
            row, own = (
                slice(self._config.mask_token, self._config.mask_token + 1),
                self._headers.get(OWN_EMBEDDING),
            )
            return (self._model.read(EMBEDDING, row) if own is None else read_block(own, row))[0]
        return (
            self._ids - np.arange(len(self._ids)) if name == "d2t" else self._model.read_rows(HEAD, self._ids)
        )

    def _read_ids(self, config: BlockConfig | EagleConfig, folder: Path) -> np.ndarray:
        """Returns the target's token id for each id of the drafter's vocabulary.

        `d2t` holds the differences.
        """
        ids, header = np.arange(config.vocabulary), self._headers.pop("d2t", None)
        if header is None and config.vocabulary == config.layers.vocab_size:
            return ids
        if header is not None and header.shape == ids.shape and header.dtype in ("I32", "I64"):
            ids = ids + read_block(header)
            if len(np.unique(ids[(ids >= 0) & (ids < config.layers.vocab_size)])) == len(ids):
                return ids
        raise SpecjaxError(
            f"The weights in {folder} lack a d2t that maps {config.vocabulary} ids to distinct ids of the "
            "target; check that config.json belongs to these weights."
        )
