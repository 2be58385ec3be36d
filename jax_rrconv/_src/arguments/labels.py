"""Labels and masks: their checks, the labels of outputs, and one integer type for both maps."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.arguments.checks import as_array_of
from jax_rrconv._src.arguments.geometry import parse_int
from jax_rrconv._src.core.marks import over_whole_axes
from jax_rrconv._src.core.pooling import combine_taps
from jax_rrconv._src.core.window import Window

# Labels from the host stay NumPy arrays until it is clear that JAX will not narrow them.
Labels = jax.Array | np.ndarray


def _limits(labels: Labels) -> tuple[int, int]:
    if labels.dtype == bool:
        return 0, 1
    info = jnp.iinfo(labels.dtype)
    return int(info.min), int(info.max)


def _survives(labels: Labels, dtype: Any) -> bool:
    """Whether converting host labels to ``dtype`` keeps their values."""
    return bool(np.array_equal(labels.astype(dtype), labels))


def too_wide(labels: Labels) -> bool:
    if not isinstance(labels, np.ndarray):
        return False
    return not _survives(labels, jax.dtypes.canonicalize_dtype(labels.dtype))


def as_labels(name: str, value: Any) -> Labels:
    hint = f"Pass one label per position, such as {name}.astype(int)."
    return as_array_of(name, value, "integer or bool labels", jnp.integer, bool, hint=hint)


def as_mask(value: Any) -> jax.Array | np.ndarray:
    hint = "Pass one such as mask != 0."
    return as_array_of("mask", value, "bools or integers", jnp.integer, bool, hint=hint)


def parse_pad_label(pad_label: Any) -> int | None:
    if pad_label is None:
        return None
    is_bool = getattr(pad_label, "dtype", None) == jnp.bool_
    return parse_int("pad_label", pad_label.astype(int) if is_bool else pad_label)


def _renumber(
    regions: Labels, out_regions: Labels, pad_label: int | None
) -> tuple[Labels, Labels, int | None]:
    """Replaces labels that need more than 32 bits with their ranks."""
    if isinstance(regions, jax.core.Tracer) or isinstance(out_regions, jax.core.Tracer):
        raise ValueError(
            "regions and out_regions mix traced labels with NumPy labels that need more than 32 "
            "bits, which JAX would truncate. Renumber them, or enable jax_enable_x64."
        )
    distinct = [np.unique(labels, return_inverse=True) for labels in (regions, out_regions)]
    # Python integers compare exactly across int64 and uint64.
    values = {value for unique, _ in distinct for value in unique.tolist()}
    ranks = {value: rank for rank, value in enumerate(sorted(values))}
    ins, outs = (
        np.array([ranks[value] for value in unique.tolist()], np.int32)[inverse]
        for unique, inverse in distinct
    )
    return ins, outs, ranks.get(pad_label)


def unify(
    regions: Labels, out_regions: Labels, pad_label: int | None
) -> tuple[jax.Array, jax.Array, int | None]:
    """Gives both label maps one type, int32 or int64, and keeps which pairs match."""
    if too_wide(regions) or too_wide(out_regions):
        regions, out_regions, pad_label = _renumber(regions, out_regions, pad_label)
    ins, outs = (
        jnp.asarray(a, jnp.int32 if isinstance(a, np.ndarray) and _survives(a, np.int32) else None)
        for a in (regions, out_regions)
    )
    (in_min, in_max), (out_min, out_max) = _limits(ins), _limits(outs)
    if pad_label is not None and not out_min <= pad_label <= out_max:
        pad_label = None  # No output has it, so an input with it matches nothing anyway.

    dtype = np.dtype(np.int64 if max(in_max, out_max) >= 2**32 else np.int32)
    ins, outs = lax.convert_element_type(ins, dtype), lax.convert_element_type(outs, dtype)
    if pad_label is not None and pad_label > jnp.iinfo(dtype).max:
        pad_label -= 2 ** (8 * dtype.itemsize)  # as the unsigned labels just wrapped
    if min(in_min, out_min) < 0 and max(in_max, out_max) > jnp.iinfo(dtype).max:
        # One map was signed and the other unsigned. Whatever is negative now has no equal in the
        # other map, and must not gain one by wrapping.
        is_pad = False if pad_label is None else outs == pad_label
        ins, outs = jnp.maximum(ins, -1), jnp.where(is_pad, -3, jnp.where(outs < 0, -2, outs))
        pad_label = None if pad_label is None else -3
    return ins, outs, pad_label


def propagate(regions: Labels, window: Window) -> Labels:
    """The label of each output, for ``regions`` whose last axes are the window's input."""
    if isinstance(regions, np.ndarray):
        return _take_labels(window, regions)
    return over_whole_axes(partial(_take_labels, window), regions, window, -window.rank)


def _take_labels(window: Window, regions: Any) -> Any:
    xp = np if isinstance(regions, np.ndarray) else jnp
    for axis in range(-window.rank, 0):
        size, count, stride = window.in_shape[axis], window.out_shape[axis], window.strides[axis]
        if size == 0 and count > 0:
            raise ValueError(
                f"regions has the empty shape {regions.shape}: no output gets a label."
            )
        first = (window.extent[axis] - 1 - sum(window.padding[axis])) // 2
        stop = first + (count - 1) * stride + 1 if count else first
        if first >= 0 and stop <= size:
            regions = regions[(..., slice(first, stop, stride)) + (slice(None),) * (-1 - axis)]
        else:
            indices = xp.clip(xp.arange(count) * stride + first, 0, size - 1)
            regions = xp.take(regions, indices, axis=axis, mode="clip")
    return regions


def mark_mixed(regions: Labels, outputs: Labels, window: Window, label: int) -> Labels:
    """Gives ``label`` to the outputs whose taps, apart from those in the padding, read several."""
    is_wide = too_wide(regions)
    outputs = outputs if is_wide else jnp.asarray(outputs)
    low, high = _limits(outputs)
    if not low <= label <= high:
        raise ValueError(
            f"mixed_label={label} does not fit regions, which is {outputs.dtype}. Pass it as int32."
        )
    if is_wide:
        regions = np.unique(regions, return_inverse=True)[1].reshape(regions.shape)
    # A window is mixed if some bit is set in one of its labels and clear in another.
    bits = jnp.asarray(regions)
    bits = bits.astype(f"uint{8 * bits.dtype.itemsize}")
    batch_rank = bits.ndim - window.rank
    in_any = partial(combine_taps, lax.bitwise_or, window, first_axis=batch_rank)
    mixed = over_whole_axes(
        lambda bits: in_any(bits) & in_any(~bits) != 0, bits, window, batch_rank
    )
    mark = np.array(label, outputs.dtype)
    return np.where(mixed, mark, outputs) if is_wide else jnp.where(mixed, mark, outputs)
