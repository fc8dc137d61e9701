"""What `auto` reports of each round."""

from jaxtyping import Array, Float, Int

from specjax.utils.structs import pytree


@pytree
class Decision:
    """Which drafter each row was given in a round, and on what grounds. Source 0 is lookup."""

    sources: Int[Array, " batch"]
    chances: Float[Array, "batch sources"]  # the probability that a source's first draft is accepted
    backlogs: Float[Array, "batch sources"]
    speedups: Float[Array, " sources"]  # forecast, had every row drafted with that source
    cost: Float[Array, ""]  # predicted for the round as it ran; 0 if it also read a backlog
    gradient: Float[Array, " corrections"]  # of `cost`, with respect to the tuner's corrections
