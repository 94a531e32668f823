"""Explain why something cannot be done at a place where it is not known which token is which."""

from .locate import HOW_TO_MARK
from .places import Place


def unclear(place: Place, wish: str) -> ValueError:
    """Make the error for a `wish` that needs to know which token is which, at a place where that is unknown."""
    if place.repeats:
        return ValueError(
            f"a loop or a branch runs the attention at {place.source} several times with the same weights, "
            f"so cannot {wish}. Use `vmap` for a loop over examples, or a Python loop to make each pass "
            "a layer."
        )
    if place.shares is not None and place.shares.view.in_order:
        return ValueError(
            f"cannot tell examples from positions in the attention at {place.source}, which is inside a `shard_map`, "
            f"so cannot {wish}. Split the inputs along their examples in `in_specs`, or call `gated` inside the "
            "`shard_map`, with each device's own gates."
        )
    if not place.view.in_order:
        return ValueError(
            f"only some tokens of the attention at {place.source} reach its projection, or not in order, so cannot "
            f"{wish}. Pick the tokens after the projection, or `mark` the heads before they are picked."
        )
    return ValueError(
        f"cannot tell examples from positions in the attention at {place.source}, so cannot {wish}. "
        "That happens when keys are shared across the batch, tokens have several axes, or attention is within "
        f"windows. {HOW_TO_MARK}"
    )
