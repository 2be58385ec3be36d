"""The operands of a short causal convolution with gates and a skip."""

import dataclasses
import itertools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.arguments.checks import as_numbers, as_values, check_shape, is_real
from jax_rrconv._src.arguments.geometry import parse_int
from jax_rrconv._src.core.mixer import PER_TOKEN
from jax_rrconv._src.core.parts import Parts
from jax_rrconv._src.core.spec import accumulator, parameter_type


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


def _select(width: int, name: str, channels: slice, count: int | None = None) -> range:
    ends = (channels.start, channels.stop, channels.step)
    start, stop, step = (None if end is None else parse_int(name, end) for end in ends)
    if step == 0 or any(end is not None and abs(end) > width for end in (start, stop)):
        raise ValueError(f"{name}={channels} must lie within the {width} channels of x.")
    chosen = range(width)[start:stop:step]
    if count not in (None, len(chosen)):
        raise ValueError(
            f"{name} selects {len(chosen)} of the {width} channels of x; the kernel has {count}."
        )
    return chosen


def count_channels(width: int, channels: Any) -> int:
    """Those that are convolved."""
    if not isinstance(channels, slice | None):
        raise TypeError(f"channels must be a slice, such as slice(0, {width}); got {channels!r}.")
    return width if channels is None else len(_select(width, "channels", channels))


def _parse_token_kernel(value: Any, x: jax.Array, kernel: Any, channels: int) -> jax.Array:
    taps = _as_real("token_kernel", value)
    if taps.shape[:-2] != x.shape[:-1] or 0 in taps.shape[-2:] or channels % taps.shape[-1]:
        raise ValueError(
            f"token_kernel has shape {taps.shape}; it must be the tokens, {x.shape[:-1]}, and then "
            f"a window and a number of heads that divides the {channels} channels."
        )
    if kernel is not None and len(kernel) != taps.shape[-2]:
        raise ValueError(
            f"token_kernel has shape {taps.shape}, and so a window of {taps.shape[-2]}, but kernel "
            f"has {len(kernel)} taps."
        )
    return taps.astype(x.dtype)


def _parse_kernel(value: Any) -> jax.Array:
    weights = _as_real("kernel", value)
    if weights.ndim < 2 or weights.shape[1:-1] not in ((), (1,)) or len(weights) == 0:
        raise ValueError(
            f"kernel has shape {weights.shape}; it must be (window, channels) or "
            "(window, 1, channels), with at least one tap."
        )
    return weights.reshape(len(weights), weights.shape[-1])


def parse_parts(split: Any, l2_norm: Any, epsilon: Any, channels: int, dtype: Any) -> Parts:
    is_many = lambda value: isinstance(value, list | tuple) or np.ndim(value) > 0
    if split is not None and not is_many(split):
        raise TypeError(f"split must be the sizes of the parts, such as (64, 64); got {split!r}.")
    sizes = [channels] if split is None else [parse_int("split", size) for size in split]
    if sum(sizes) != channels or min(sizes, default=-1) < 0:
        raise ValueError(f"split={split!r} must be sizes that add up to the {channels} channels.")
    given = list(l2_norm) if is_many(l2_norm) else [l2_norm] * len(sizes)
    if len(given) != len(sizes) or any(isinstance(head, bool) for head in given):
        raise ValueError(
            f"l2_norm={l2_norm!r} must be the size of a head, or one for each of the {len(sizes)} "
            "parts, with None for a part to leave."
        )
    heads = [None if head is None else parse_int("l2_norm", head) for head in given]
    if any(h is not None and (h < 1 or size % h) for h, size in zip(heads, sizes, strict=True)):
        raise ValueError(f"l2_norm={l2_norm!r} must divide the channels of its parts, {sizes}.")
    if not (isinstance(epsilon, numbers.Real) and 0 <= float(epsilon) < math.inf):
        raise ValueError(f"l2_epsilon must be a Python number, at least 0; got {epsilon!r}.")
    # Padding is zeros, which must stay so.
    least = max(float(epsilon), float(jnp.finfo(accumulator(dtype)).tiny)) * any(heads)
    return Parts(tuple(itertools.accumulate(sizes[:-1])), tuple(h or 0 for h in heads), least)


def parse_mixer(
    x: Any,
    kernel: Any,
    token_kernel: Any,
    bias: Any,
    channels: Any,
    in_gate: Any,
    out_gate: Any,
    skip: Any,
) -> MixerOperands:
    tokens = as_values({"x": x})["x"]
    if tokens.ndim < 2:
        raise ValueError(f"x has shape {tokens.shape}; its last axes must be tokens and channels.")
    if kernel is None and token_kernel is None:
        raise TypeError("kernel may be None only if there is a token_kernel.")
    count, own = count_channels(tokens.shape[-1], channels), {}
    weights: Any = None if kernel is None else _parse_kernel(kernel)
    if token_kernel is not None:
        own["token_kernel"] = taps = _parse_token_kernel(token_kernel, tokens, weights, count)
        weights = jnp.zeros((taps.shape[-2], count), taps.dtype) if kernel is None else weights
    count = weights.shape[-1]
    arrays, offsets = {"kernel": weights}, {}
    if bias is not None:
        arrays["bias"] = _as_real("bias", bias)
        check_shape("bias", arrays["bias"], (count,), "one per channel")
    if channels is None and count != tokens.shape[-1]:
        is_transposed = len(weights) == tokens.shape[-1]
        raise ValueError(
            f"kernel has shape {weights.shape}, with {count} channels, but x has shape "
            f"{tokens.shape}. "
            + ("The window comes first: pass kernel.T." if is_transposed else "Pass channels.")
        )

    dtype = parameter_type(tokens.dtype, arrays.values())
    arrays = {"x": tokens} | {role: array.astype(dtype) for role, array in arrays.items()} | own

    wanted = (*tokens.shape[:-1], count)
    given = (channels or slice(None), in_gate, out_gate, skip)
    for role, value in zip(PER_TOKEN, given, strict=True):
        if isinstance(value, slice):
            chosen = _select(tokens.shape[-1], "channels" if role == "x" else role, value, count)
            # Channels with a step are cut out. If they are the inputs, they replace x.
            if chosen.step == 1 and count and arrays["x"] is tokens:
                offsets[role] = chosen.start
            else:
                arrays[role] = tokens[..., value]
                offsets |= {"x": 0} if role == "x" else {}
        elif value is not None:
            arrays[role] = _as_real(role, value).astype(tokens.dtype)
            check_shape(role, arrays[role], wanted, "like the result, or a slice of x's channels")
    return MixerOperands(arrays, offsets)
