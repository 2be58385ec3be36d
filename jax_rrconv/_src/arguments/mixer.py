"""The operands of a short causal convolution with gates and a skip."""

import dataclasses
from typing import Any

import jax
from jax import lax

from jax_rrconv._src.arguments.checks import as_numbers, as_values, is_real
from jax_rrconv._src.arguments.geometry import parse_int
from jax_rrconv._src.core.mixer import PER_TOKEN
from jax_rrconv._src.core.spec import parameter_type


@dataclasses.dataclass(frozen=True)
class MixerOperands:
    """All in the type of x, except that beside a half type the parameters may both be float32."""

    arrays: dict[str, jax.Array]  # the kernel is (window, channels)
    offsets: dict[str, int]  # of the inputs, and of each gate or skip that is a slice of x

    def without_overlaps(self) -> "MixerOperands":
        """Cuts out each slice that overlaps an earlier one, but for a skip around the input."""
        arrays, count = dict(self.arrays), self.arrays["kernel"].shape[-1]
        offsets: dict[str, int] = {}
        for role, first in self.offsets.items():
            is_around = role == "skip" and first == offsets["x"]
            if is_around or all(abs(first - other) >= count for other in offsets.values()):
                offsets[role] = first
            else:
                arrays[role] = lax.slice_in_dim(arrays["x"], first, first + count, axis=-1)
        return MixerOperands(arrays, offsets)


def _as_real(name: str, value: Any) -> jax.Array:
    array = as_numbers(name, value)
    if not (is_real(array.dtype) or array.dtype == bool):
        raise TypeError(f"{name} must hold real numbers; got {array.dtype}.")
    return array


def _select(x: jax.Array, name: str, channels: slice, count: int) -> range:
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
    return chosen


def parse_mixer(
    x: Any, kernel: Any, bias: Any, channels: Any, in_gate: Any, out_gate: Any, skip: Any
) -> MixerOperands:
    tokens = as_values({"x": x})["x"]
    if tokens.ndim < 2:
        raise ValueError(f"x has shape {tokens.shape}; its last axes must be tokens and channels.")
    weights = _as_real("kernel", kernel)
    if weights.ndim < 2 or weights.shape[1:-1] not in ((), (1,)) or len(weights) == 0:
        raise ValueError(
            f"kernel has shape {weights.shape}; it must be (window, channels) or "
            "(window, 1, channels), with at least one tap."
        )
    count = weights.shape[-1]
    arrays, offsets = {"kernel": weights.reshape(len(weights), count)}, {}
    if bias is not None:
        arrays["bias"] = _as_real("bias", bias)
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

    dtype = parameter_type(tokens.dtype, arrays.values())
    arrays = {"x": tokens} | {role: array.astype(dtype) for role, array in arrays.items()}

    wanted = (*tokens.shape[:-1], count)
    given = (channels or slice(None), in_gate, out_gate, skip)
    for role, value in zip(PER_TOKEN, given, strict=True):
        if isinstance(value, slice):
            chosen = _select(tokens, "channels" if role == "x" else role, value, count)
            # Channels with a step are cut out. If they are the inputs, they replace x.
            if chosen.step == 1 and count and arrays["x"] is tokens:
                offsets[role] = chosen.start
            else:
                arrays[role] = tokens[..., value]
                offsets |= {"x": 0} if role == "x" else {}
        elif value is not None:
            arrays[role] = _as_real(role, value).astype(tokens.dtype)
            if arrays[role].shape != wanted:
                raise ValueError(
                    f"{role} has shape {arrays[role].shape}; it must have the result's, {wanted}, "
                    "or be a slice of the channels of x."
                )
    return MixerOperands(arrays, offsets)
