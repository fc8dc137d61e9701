"""Finds a calibration in the cache or among the shipped ones, or else measures it."""

import contextlib
import dataclasses
import hashlib
import platform
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

from specjax.calibration.heads import find_retrieval, longest_prompt
from specjax.calibration.needles import needle_prompts
from specjax.calibration.results import Calibration, read_calibration
from specjax.calibration.timing import measure_costs, timed_rows
from specjax.calibration.traces import ANSWER
from specjax.errors import SpecjaxError
from specjax.files import write_text
from specjax.hosts import first_hosts
from specjax.state import Params
from specjax.text.tokenizer import Tokenizer
from specjax_kernels.host import cache_folder, thread_count

SHIPPED = Path(__file__).with_name("shipped")
NEEDLES, NEEDLE_TOKENS = 8, 2048


@dataclasses.dataclass(frozen=True)
class Calibrator:
    """With `afresh`, it measures even what it could have found."""

    params: Params
    tokenizer: Tokenizer
    fingerprints: Sequence[str]  # the target's, and the draft model's if there is one
    afresh: bool = False

    def costs(self, batch: int) -> Calibration:
        model, rows, target = self.params.target, timed_rows(batch), self.fingerprints[0]
        device = jax.devices()[0]
        host = (platform.machine(), thread_count()) if device.platform == "cpu" else ()
        setup = (model.dtype.name, model.backend.name, model.split.devices, rows, device.device_kind, *host)
        name = f"costs-{target}-{hashlib.sha256(repr(setup).encode()).hexdigest()[:12]}"
        return self._find(name, "costs", lambda: Calibration(target=target, costs=measure_costs(model, rows)))

    def retrieval(self, prompts: Sequence[Sequence[int]] | None = None) -> Calibration:
        target, draft = self.fingerprints

        def measure() -> Calibration:
            tokens = min(NEEDLE_TOKENS, longest_prompt(self.params))
            if tokens < ANSWER:
                raise SpecjaxError(f"calibration needs models with a context of {2 * ANSWER} tokens or more")
            found = find_retrieval(self.params, prompts or needle_prompts(self.tokenizer, NEEDLES, tokens))
            return Calibration(target=target, draft=draft, retrieval=found)

        return self._find(f"heads-{target}-{draft}", "retrieval", measure)

    def _find(self, name: str, part: str, measure: Callable[[], Calibration]) -> Calibration:
        """Hosts must compile the same program, so all take the first one's result."""
        cached, found = cache_folder() / "calibration" / f"{name}.json", ""
        for path in () if self.afresh else (cached, SHIPPED / cached.name):
            with contextlib.suppress(SpecjaxError):  # Missing, damaged, or from a later release.
                if not found and getattr(calibration := read_calibration(path), part):
                    found = calibration.to_json()
        if not (found := first_hosts(found)):
            found = first_hosts(measure().to_json())
            with contextlib.suppress(OSError):  # A read-only home only makes start-up slower.
                cached.parent.mkdir(parents=True, exist_ok=True)
                write_text(cached, found)
        return Calibration.from_json(found)
