"""What lies in the padding: nothing, or copies of the input."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_rrconv._src.arguments.geometry import COPY_MODES, PaddingLike, per_axis
from jax_rrconv._src.core.window import Window

PaddingMode = str | Sequence[str]

_MODES = ("zeros", "wrap", "reflect", "symmetric", "edge")


def _pad_axis(array: jax.Array, axis: int, pair: tuple[int, int], mode: str) -> jax.Array:
    if mode != "edge":
        return jnp.pad(array, [pair if i == axis else (0, 0) for i in range(array.ndim)], mode)
    # jnp.pad would slice the ends off every axis, which moves data between the shards of a batch.
    low, high = (
        lax.index_in_dim(array, end, axis).repeat(count, axis)
        for end, count in zip((0, -1), pair, strict=True)
    )
    return jnp.concatenate([low, array, high], axis)


@dataclasses.dataclass(frozen=True)
class Copies:
    """For each spatial axis, a mode of ``jnp.pad`` and the amounts that it fills."""

    modes: tuple[str, ...]
    amounts: tuple[tuple[int, int], ...]

    def fill(self, array: jax.Array, first_axis: int) -> jax.Array:
        """Pads the array, whose spatial axes start at ``first_axis``."""
        for axis, (mode, pair) in enumerate(zip(self.modes, self.amounts, strict=True), first_axis):
            if any(pair):
                array = _pad_axis(array, axis, pair, mode)
        return array

    def remaining(self, window: Window) -> Window:
        """The same window on a filled array."""
        axes = list(zip(window.in_shape, window.padding, self.amounts, strict=True))
        return dataclasses.replace(
            window,
            in_shape=tuple(size + sum(filled) for size, _, filled in axes),
            padding=tuple((pair[0] - filled[0], pair[1] - filled[1]) for _, pair, filled in axes),
        )


def parse_copies(window: Window, padding: PaddingLike, padding_mode: PaddingMode) -> Copies:
    modes = per_axis("padding_mode", padding_mode, window.rank, "string")
    if not all(isinstance(mode, str) and mode in _MODES for mode in modes):
        raise ValueError(
            f"padding_mode={padding_mode!r} must be one of {', '.join(map(repr, _MODES))}, or one "
            "of them for each spatial axis."
        )
    if isinstance(padding, str) and (implied := COPY_MODES.get(padding.upper())):
        if set(modes) not in ({"zeros"}, {implied}):
            raise ValueError(
                f"padding={padding!r} means padding_mode={implied!r}, which contradicts "
                f"padding_mode={padding_mode!r}. Give the amounts instead, such as padding='SAME'."
            )
        modes = [implied] * window.rank
    # A negative amount crops, whatever the mode.
    amounts = tuple(
        (0, 0) if mode == "zeros" else (max(low, 0), max(high, 0))
        for mode, (low, high) in zip(modes, window.padding, strict=True)
    )
    if any(size == 0 and any(pair) for size, pair in zip(window.in_shape, amounts, strict=True)):
        raise ValueError(
            f"padding_mode={padding_mode!r} cannot pad an empty spatial shape {window.in_shape}."
        )
    return Copies(tuple(map(str, modes)), amounts)
