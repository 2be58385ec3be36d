"""The operands of a short causal convolution with gates and a skip."""

import dataclasses
from typing import Any

import jax
from jax import lax

from jax_rrconv._src.arguments.checks import as_numbers, as_values, is_real
from jax_rrconv._src.arguments.geometry import parse_int
from jax_rrconv._src.core.update import PER_TOKEN


@dataclasses.dataclass(frozen=True)
class Mixer:
    """All in the type of x. A gate or skip that was given as a slice is x itself."""

    arrays: dict[str, jax.Array]  # the kernel is (window, channels)
    offsets: dict[str, int]  # for those of PER_TOKEN, the first of their channels that is read

    def cut(self, role: str) -> jax.Array:
        first, count = self.offsets[role], self.arrays["kernel"].shape[-1]
        return lax.slice_in_dim(self.arrays[role], first, first + count, axis=-1)


def _in_type_of(x: jax.Array, name: str, value: Any) -> jax.Array:
    array = as_numbers(name, value)
    if not (is_real(array.dtype) or array.dtype == bool):
        raise TypeError(f"{name} must hold real numbers; got {array.dtype}.")
    return array.astype(x.dtype)


def _select(x: jax.Array, name: str, channels: slice, count: int) -> tuple[jax.Array, int]:
    ends = (channels.start, channels.stop, channels.step)
    start, stop, step = (None if end is None else parse_int(name, end) for end in ends)
    width = x.shape[-1]
    if step == 0 or any(end is not None and abs(end) > width for end in (start, stop)):
        raise ValueError(f"{name}={channels} must lie within the {width} channels of x.")
    chosen = range(width)[start:stop:step]
    if len(chosen) != count:
        raise ValueError(
            f"{name} selects {len(chosen)} of the {width} channels of x; the kernel has {count}."
        )
    return (x, chosen.start) if chosen.step == 1 and count else (x[..., start:stop:step], 0)


def parse_mixer(
    x: Any, kernel: Any, bias: Any, channels: Any, in_gate: Any, out_gate: Any, skip: Any
) -> Mixer:
    tokens = as_values({"x": x})["x"]
    if tokens.ndim < 2:
        raise ValueError(f"x has shape {tokens.shape}; its last axes must be tokens and channels.")
    weights = _in_type_of(tokens, "kernel", kernel)
    if weights.ndim < 2 or weights.shape[1:-1] not in ((), (1,)) or len(weights) == 0:
        raise ValueError(
            f"kernel has shape {weights.shape}; it must be (window, channels) or "
            "(window, 1, channels), with at least one tap."
        )
    count = weights.shape[-1]
    arrays, offsets = {"kernel": weights.reshape(len(weights), count)}, {}
    if bias is not None:
        arrays["bias"] = _in_type_of(tokens, "bias", bias)
        if arrays["bias"].shape != (count,):
            raise ValueError(
                f"bias has shape {arrays['bias'].shape}; it must be ({count},), one per channel."
            )
    if channels is None and count != tokens.shape[-1]:
        is_transposed = len(weights) == tokens.shape[-1]
        raise ValueError(
            f"kernel has shape {weights.shape}, with {count} channels, but x has shape "
            f"{tokens.shape}. "
            + ("The window comes first: pass kernel.T." if is_transposed else "Pass channels.")
        )
    if not isinstance(channels, slice | None):
        raise TypeError(f"channels must be a slice, such as slice(0, {count}); got {channels!r}.")

    wanted = (*tokens.shape[:-1], count)
    given = (channels or slice(None), in_gate, out_gate, skip)
    for role, value in zip(PER_TOKEN, given, strict=True):
        if isinstance(value, slice):
            name = "channels" if role == "x" else role
            arrays[role], offsets[role] = _select(tokens, name, value, count)
        elif value is not None:
            arrays[role], offsets[role] = _in_type_of(tokens, role, value), 0
            if arrays[role].shape != wanted:
                raise ValueError(
                    f"{role} has shape {arrays[role].shape}; it must have the result's, {wanted}, "
                    "or be a slice of the channels of x."
                )
    return Mixer(arrays, offsets)
