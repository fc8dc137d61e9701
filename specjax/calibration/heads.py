"""Finds the heads on which a sparse verifier scores tokens, after Dustin (arXiv:2606.24957)."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Float, Int

from specjax.attention.budget import LEAST_TOKENS
from specjax.attention.heads import HeadIds
from specjax.calibration.results import Retrieval
from specjax.calibration.traces import Trace
from specjax.verifiers.sparse import choose_tokens
from specjax_kernels import Backend

HEADS, DRAFT_LAYERS = 4, 3
SPLITS = tuple(eighths / 8 for eighths in range(9))
BUDGET_SHARE = 8  # An eighth of each prompt.


class Candidates:
    """Holds the best heads in each layer of one model, ranked by their attention to what the answers copied."""

    def __init__(
        self, attention: Sequence[Float[np.ndarray, "layers rounds heads context"]], traces: Sequence[Trace]
    ) -> None:
        merit = sum(
            (each.astype(np.float32) @ one.worth).sum(1) for each, one in zip(attention, traces, strict=True)
        )
        self._best: Int[np.ndarray, "layers best"] = np.sort(
            np.argsort(-merit, axis=1, kind="stable")[:, :HEADS]
        )
        chosen = (np.take_along_axis(each, self._best[:, None, :, None], axis=2) for each in attention)
        self._scores = np.concatenate([each.sum(2, dtype=np.float32) for each in chosen], axis=1)
        self.layers = range(len(self._best))

    def scores(self, layers: Iterable[int]) -> Float[np.ndarray, "rounds context"]:
        return self._scores[list(layers)].sum(0)

    def heads(self, layers: Iterable[int]) -> HeadIds:
        return tuple((layer, head) for layer in sorted(layers) for head in self._best[layer].tolist())


def find_retrieval(traces: Sequence[Trace]) -> Retrieval:
    """Chooses the target's layer, then any draft model's layers one at a time, and then the split.

    Each choice is the one whose selected tokens recover the most of the verification's attention.
    """
    target = Candidates([each.history for each in traces], traces)
    lookaheads = [each.lookahead for each in traces if each.lookahead is not None]
    draft = Candidates(lookaheads, traces) if lookaheads else None
    cached, needed = (np.concatenate([getattr(each, name) for each in traces]) for name in ("cached", "needed"))
    budget = (cached // BUDGET_SHARE).clip(LEAST_TOKENS).clip(max=cached)
    choose = jax.jit(choose_tokens, static_argnames=("backend", "size"))

    # A few sinks hold most of all attention, so what the answers copied weighs as much as the rest.
    copied = needed * np.concatenate([np.broadcast_to(each.worth, each.needed.shape) for each in traces])
    wanted = needed + copied * needed.sum() / max(copied.sum(), 1e-30)

    def recovery(layer: int, draft_layers: Sequence[int], split: float, mass: np.ndarray = wanted) -> float:
        scores = target.scores([layer]), draft.scores(draft_layers) if draft else None
        chosen = np.asarray(
            choose(Backend(), *scores, np.float32(split), budget, cached, 0 * cached, int(budget.max()))
        )
        return float((np.take_along_axis(mass, chosen, axis=1) * (chosen >= 0)).sum(1).mean())

    layer, layers = max(target.layers, key=lambda layer: recovery(layer, [], 0.0)), list[int]()
    found = Retrieval(target_heads=target.heads([layer]), draft_heads=())
    if draft is not None:
        for _ in draft.layers[:DRAFT_LAYERS]:
            unused = (each for each in draft.layers if each not in layers)
            layers.append(max(unused, key=lambda each: recovery(layer, [*layers, each], 0.5)))
        split = max(SPLITS, key=lambda split: recovery(layer, layers, split))
        found = replace(found, draft_heads=draft.heads(layers), split=split)
    return replace(found, recovery=min(1.0, round(recovery(layer, layers, found.split, needed), 3)))
