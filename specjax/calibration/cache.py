"""Finds a calibration in the cache or among the shipped ones, or else measures it."""

import contextlib
import dataclasses
import hashlib
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax

from specjax.calibration.heads import find_retrieval
from specjax.calibration.needles import needles
from specjax.calibration.refresh import find_refresh_layer
from specjax.calibration.results import Calibration
from specjax.calibration.timing import measure_costs
from specjax.calibration.traces import traces
from specjax.core.state import Params
from specjax.text.tokenizer import Tokenizer
from specjax.utils.errors import SpecjaxError
from specjax.utils.hosts import first_hosts
from specjax_kernels import Quantization
from specjax_kernels.cache import Cache
from specjax_kernels.host import cache_folder, thread_count

SHIPPED = Path(__file__).with_name("shipped")
NEEDLES, NEEDLE_TOKENS = 8, 2048
LEAST_CONTEXT = 32
MOST_BYTES = 64 << 20
ENTRY = r"(costs|refresh_layer|retrieval)(-[0-9a-f]{12}){1,3}\.json"


@dataclasses.dataclass(frozen=True)
class Calibrator:
    params: Params
    tokenizer: Tokenizer
    fingerprints: Sequence[str]  # the target's, and the draft model's if there is one
    prompts: Sequence[Sequence[int]] = ()  # in place of the generated ones
    afresh: bool = False  # measures even what it could have found

    def complete(self, given: Calibration, parts: Iterable[str]) -> Calibration:
        """Adds the fields named in `parts`, where they are missing."""
        found = {part: self._find(part) for part in parts if getattr(given, part) is None}
        return dataclasses.replace(given, **self._models("retrieval") | found)

    def _models(self, part: str) -> dict[str, Any]:
        """The fingerprints of the models that this part of a calibration depends on."""
        return dict(
            zip(("target", "draft") if part == "retrieval" else ("target",), self.fingerprints, strict=False)
        )

    def _find(self, part: str) -> Any:
        """Finds or measures one part. All hosts take the first host's result, to compile the same program."""
        cache = Cache(cache_folder() / "calibration", ENTRY, MOST_BYTES)
        names, found = [f"{part}-{key}.json" for key in self._keys(part)], ""
        for name in () if self.afresh else names:
            shipped = (SHIPPED / name).read_bytes() if (SHIPPED / name).exists() else b""
            found = found or self._if_usable(cache.read(name), part) or self._if_usable(shipped, part)
        if not (found := first_hosts(found)):
            measured = self._models(part) | {part: self._measure(part)}
            found = first_hosts(Calibration(**measured).to_json())
            with contextlib.suppress(OSError):  # A read-only home only makes start-up slower.
                cache.write(names[0], found.encode())
        return getattr(Calibration.from_json(found), part)

    def _if_usable(self, stored: bytes, part: str) -> str:
        """Returns the stored JSON, or an empty string if it is missing, damaged or from a later release."""
        try:
            found = Calibration.from_json(stored.decode(errors="replace"))
            models = (self.params.target, self.params.drafter)[: len(self._models(part))]
            found.check_fits([model.config for model in models], part)
        except SpecjaxError:
            return ""
        is_for_these = all(getattr(found, role) == each for role, each in self._models(part).items())
        return found.to_json() if is_for_these and getattr(found, part) is not None else ""

    def _keys(self, part: str) -> list[str]:
        """Returns the key to store a part under, followed by any other at which a usable one may be.

        Heads and layers that were found on a checkpoint's own weights serve rounded ones, but not the reverse.
        """
        model, device = self.params.target, jax.devices()[0]
        rounded_kv = [model.kv_dtype.name] if model.kv_dtype != model.dtype else []
        if part != "costs":
            exact, models = "-".join(self._models(part).values()), (self.params.target, self.params.drafter)
            kinds = [each.weight_dtype for each in models[: len(self._models(part))]]
            rounded = [kind.name if isinstance(kind, Quantization) else None for kind in kinds] + rounded_kv
            return [f"{exact}-{short_hash(rounded)}", exact] if any(rounded) else [exact]
        host = (platform.machine(), thread_count()) if device.platform == "cpu" else ()
        setup = (
            model.dtype.name,
            model.weight_dtype.name,
            model.backend.name,
            model.parallel.devices,
            device.device_kind,
            *host,
            *rounded_kv,
        )
        return [f"{self.fingerprints[0]}-{short_hash(setup)}"]

    def _measure(self, part: str) -> Any:
        if any(
            model.config.window
            for model in (self.params.target, self.params.drafter)[: len(self._models(part))]
        ):
            raise SpecjaxError(
                "calibration is for the sparse methods, which cannot run a model with a sliding window"
            )
        if part == "costs":
            return measure_costs(self.params.target)
        context = min(
            model.config.context_length for model in (self.params.target, self.params.drafter) if model
        )
        if context < LEAST_CONTEXT:
            raise SpecjaxError(f"calibration needs models with a context of {LEAST_CONTEXT} tokens or more")
        prompts = self.prompts or [
            ids for ids, _ in needles(self.tokenizer, NEEDLES, min(NEEDLE_TOKENS, context), seed=0)
        ]
        if part == "refresh_layer":
            return find_refresh_layer(self.params.target, prompts)
        return find_retrieval(traces(self.params, prompts))


def short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
