"""Where XLA's own code beats the native kernels, and which of its forms is fastest.

The benchmark suites `crossover`, `matmul`, `losses` and `cpu-crossover` time both sides.
"""

import math
from collections.abc import Mapping
from typing import Any

from jax.export import is_symbolic_dim

from jax_rrconv._src.backends import xla
from jax_rrconv._src.core.slices import SHORT_WINDOW
from jax_rrconv._src.core.spec import (
    Direction,
    Shaped,
    Spec,
    accumulator,
    channels,
    is_depthwise,
    is_quantized,
    value_dtype,
)

# From this many channels a group, in and out, XLA's own convolution beats the CUDA families. On an
# H100 it takes 1.4 times as long as ours at 32 channels, and 0.75 times at 64.
_WIDE_GROUP = 64
# From this many weights a tap and group, a matrix product per tap beats a kernel that is not tuned.
_MANY_WEIGHTS = 64
# On a CPU, copying halos into planes is most of the time of a window with few taps, so XLA's fused
# slices win on images with at most this many channels and taps.
_LITTLE_WORK = ((1, 27), (8, 9))
# From this many filters of one channel, those slices fill their vectors and win going forward.
_MANY_FILTERS = 16
# Under this many channels, XLA's convolution on a CPU can take 100 times as long as ours for a
# kernel gradient or a strided input gradient.
_NARROW_DENSE = 64
# The CPU's maximum has lanes across channels, most of which idle with this few.
_FEW_POOLED_CHANNELS = 4
# On a GPU, they win along one axis with at most this many channels and taps.
_NARROW_SIGNAL = (24, 4)
# Elsewhere it takes at most this many taps. Under strides they then win on one channel, and going
# forward on this many.
_FEW_TAPS, _FEW_STRIDED_CHANNELS = 9, 3
# With at most this many channels and values, our kernels cannot make up for their longer start.
_SMALL_CALL = (2, 2_500_000)
# A channel multiplier with at most this many channels, in and out, leaves a matrix product empty.
_NARROW_MULTIPLIER = (4, 16)
# Slices beat our kernels on a multiplier with more than a few taps: up to this many in float32
# under strides, and up to this many if it is narrow and has no labels.
_STRIDED_MULTIPLIER_TAPS, _NARROW_MULTIPLIER_TAPS = 49, 25
# From at least this many channels to at most this many, as in a network's last layer, a product for
# each tap leaves the tensor cores' columns empty.
_LAST_LAYER = (32, 4)
# Planes of products then beat the gemm family from this many bytes of x for each result: where they
# and x fit in this much of the L2 cache, and where they do not.
_CACHE_BYTES, _BYTES_FOR_PLANES = 32 << 20, (40, 96)
# The most planes that are written out.
_MOST_PLANES = 81


def _has_own_operation(spec: Spec, arrays: Mapping[str, Shaped]) -> bool:
    """Whether XLA has an operation for this call that beats a sum over taps.

    Its convolution knows no labels and cannot give int32 sums on a GPU, and with one channel a
    group the sum is faster.
    """
    return not ("regions" in arrays or is_quantized(arrays) or channels(arrays)[0] == 1)


def _widens(spec: Spec, arrays: Mapping[str, Shaped]) -> bool:
    return spec.wide_gradients and value_dtype(arrays).itemsize == 2


def _cpu_form(direction: Direction, spec: Spec, arrays: Mapping[str, Shaped]) -> xla.Method:
    """How a CPU sums a short window."""
    window, (ins, _, outs) = spec.window, channels(arrays)
    if direction == "kernel_grad":
        return "loop"  # it does not fuse these sums, and would keep all taps' products
    # A matrix product cannot read a slice in place, so shifting its result saves a copy a tap.
    # Depthwise calls have no such copy, and their training steps would be up to 5 times slower.
    is_matrix_product = (ins if direction == "forward" else outs) > 1
    return "products" if window.keeps_size and is_matrix_product else "taps"


def _at_most(limit: int, *sizes: int) -> bool:
    """Whether the product of the sizes is known to be that small."""
    product = math.prod(sizes)
    return not is_symbolic_dim(product) and product <= limit


def _is_plain_forward(direction: Direction, spec: Spec, arrays: Mapping[str, Shaped]) -> bool:
    scales = spec.normalize is not None or "given_factors" in arrays
    return direction == "forward" and spec.pool is None and not scales


def _is_last_layer(spec: Spec, arrays: Mapping[str, Shaped]) -> bool:
    window, (ins, groups, outs) = spec.window, channels(arrays)
    if spec.replaces_lax or spec.holes or window.modes or is_quantized(arrays):
        return False
    has_shape = groups == 1 and ins >= _LAST_LAYER[0] and outs <= _LAST_LAYER[1]
    return has_shape and window.keeps_size and window.taps > 1


def _planes_beat_cuda(direction: Direction, spec: Spec, arrays: Mapping[str, Shaped]) -> bool:
    if not _is_plain_forward(direction, spec, arrays) or not _is_last_layer(spec, arrays):
        return False
    window, (ins, _, outs), dtype = spec.window, channels(arrays), value_dtype(arrays)
    pixels = (*spec.batch_shape(arrays), *window.in_shape)
    x, planes = ins * dtype.itemsize, window.taps * outs * accumulator(dtype).itemsize  # a pixel's
    is_faster = x >= outs * _BYTES_FOR_PLANES[not _at_most(_CACHE_BYTES, x + planes, *pixels)]
    fits = planes <= x or _at_most(_CACHE_BYTES, planes, *pixels)
    return is_faster and fits and window.taps <= _MOST_PLANES


def xla_method(
    platform: str,
    direction: Direction,
    spec: Spec,
    arrays: Mapping[str, Shaped],
    partitioned: bool = False,
) -> xla.Method:
    """``partitioned`` says that XLA will split the call, and it gathers for grouped convolution."""
    window, groups = spec.window, channels(arrays)[1]
    if spec.replaces_lax:
        return "conv"
    if platform == "cuda" and _planes_beat_cuda(direction, spec, arrays):
        return "planes"
    if platform == "cuda" and _slices_beat_multiplier(direction, spec, arrays):
        return "taps"
    if not _has_own_operation(spec, arrays) or (partitioned and groups > 1):
        if window.taps > SHORT_WINDOW:
            return "loop"
        on_one_cpu = platform == "cpu" and not partitioned
        return _cpu_form(direction, spec, arrays) if on_one_cpu else "taps"
    pointwise = window.taps == max(window.strides) == 1 and set(window.padding) == {(0, 0)}
    return "dot" if pointwise and groups == 1 else "conv"


def keeps_sums_apart(platform: str, direction: Direction, spec: Spec, groups: int) -> bool:
    """Whether to keep XLA from fusing other passes into the sums of a kernel gradient's taps.

    On a GPU that fusion takes 2 to 7 times as long as the passes apart, except with one channel and
    on sequences with two or very many, where it saves 10 to 30%.
    """
    is_slow = groups > 1 if spec.window.rank > 1 else 2 < groups <= _NARROW_SIGNAL[0]
    return platform == "cuda" and direction == "kernel_grad" and is_slow


def _filters_share_x(spec: Spec, arrays: Mapping[str, Shaped]) -> bool:
    """Whether x is shared along the last batch axis, as for a channels-first multiplier."""
    if "x" not in arrays or channels(arrays)[1] > 1:
        return False
    return spec.batch_of("x", arrays["x"])[-1:] == (1,) != spec.batch_shape(arrays)[-1:]


def _slices_beat_cuda(direction: Direction, spec: Spec, arrays: Mapping[str, Shaped]) -> bool:
    window, groups = spec.window, channels(arrays)[1]
    if spec.replaces_lax or spec.pool or spec.maximum or window.modes or is_quantized(arrays):
        return False
    if window.taps > _FEW_TAPS:
        return False
    if max(window.strides) > 1:
        return groups <= (_FEW_STRIDED_CHANNELS if direction == "forward" else 1)
    if spec.normalize or "given_factors" in arrays:
        return False
    # Slices read a shared x once for all its filters. Our backward pass catches up in wide types.
    is_ahead = direction == "forward" or value_dtype(arrays).itemsize == 2
    if is_ahead and "regions" not in arrays and _filters_share_x(spec, arrays):
        return True
    sizes = (*spec.batch_shape(arrays), *window.in_shape, groups)
    is_small = groups <= _SMALL_CALL[0] and _at_most(_SMALL_CALL[1], *sizes)
    if direction == "forward" and is_small:
        return True
    if window.rank > 1:
        return False
    is_narrow = groups <= _NARROW_SIGNAL[0] and window.taps <= _NARROW_SIGNAL[1]
    # Our backward pass wins on several channels, unless dilation scatters its loads.
    is_spread = max(window.dilation) > 1 and "regions" not in arrays
    wins_backward = groups == 1 or is_spread or is_small
    return is_narrow and (wins_backward or direction in ("forward", "input_grad"))


def _is_narrow_multiplier(arrays: Mapping[str, Shaped]) -> bool:
    _, groups, outs = channels(arrays)
    return groups <= _NARROW_MULTIPLIER[0] and groups * outs <= _NARROW_MULTIPLIER[1]


def _is_stem(arrays: Mapping[str, Shaped]) -> bool:
    """Whether a multiplier is a first layer, whose forward pass has a family of its own."""
    _, groups, outs = channels(arrays)
    return groups == 1 and outs % 8 == 0 and value_dtype(arrays).itemsize == 2


def _slices_beat_multiplier(direction: Direction, spec: Spec, arrays: Mapping[str, Shaped]) -> bool:
    """Going forward, they read each input once for all its filters."""
    window, (ins, groups, outs) = spec.window, channels(arrays)
    if not ins == 1 < outs or window.modes or spec.replaces_lax or is_quantized(arrays):
        return False
    if not _is_plain_forward(direction, spec, arrays) or _is_stem(arrays):
        return False
    is_float32 = value_dtype(arrays) == "float32"
    if is_float32 and max(window.strides) > 1:
        return window.taps <= _STRIDED_MULTIPLIER_TAPS
    if "regions" not in arrays and _is_narrow_multiplier(arrays):
        return window.taps <= (_NARROW_MULTIPLIER_TAPS if is_float32 or groups == 1 else _FEW_TAPS)
    return is_float32 and window.taps <= _FEW_TAPS


def _cpu_convolution_is_fast(direction: Direction, spec: Spec, ins: int, outs: int) -> bool:
    """For XLA's, with one group. On volumes it takes at least twice as long as ours."""
    window = spec.window
    if window.taps == 1:
        return True
    if window.rank == 3:
        return False
    if direction == "input_grad" and max(window.strides) > 1:
        return min(ins, outs) >= _NARROW_DENSE
    return direction != "kernel_grad" or outs >= _NARROW_DENSE


def xla_beats_tuned_kernels(
    platform: str, direction: Direction, spec: Spec, arrays: Mapping[str, Shaped]
) -> bool:
    (ins, groups, outs), taps = channels(arrays), spec.window.taps
    if platform == "cuda" and is_depthwise(arrays):
        return _slices_beat_cuda(direction, spec, arrays)
    if platform == "cuda":
        call = (direction, spec, arrays)
        if _planes_beat_cuda(*call) or _slices_beat_multiplier(*call):
            return True
        # XLA's convolution gives a float32 gradient only from float32 copies of its operands.
        needs_copies = direction == "kernel_grad" and _widens(spec, arrays)
        # Its matrix product is 1.6 to 2.5 times as fast as ours.
        is_wide = (min(ins, outs) >= _WIDE_GROUP and not needs_copies) or groups == taps == 1
        return is_wide and spec.pool is None and _has_own_operation(spec, arrays)
    is_plain = direction in ("forward", "input_grad") and spec.normalize is None
    if groups == ins == 1 and outs >= _MANY_FILTERS and direction == "forward":
        return is_plain and taps <= SHORT_WINDOW and not spec.replaces_lax
    if not is_depthwise(arrays):
        is_own = groups == 1 and _has_own_operation(spec, arrays)
        return is_own and _cpu_convolution_is_fast(direction, spec, ins, outs)
    if spec.maximum:
        is_quick = direction == "forward" or (groups == 1 and taps > SHORT_WINDOW)
        return groups <= _FEW_POOLED_CHANNELS and is_quick
    if spec.replaces_lax and groups > 1:
        return False  # the alternative is then lax's grouped convolution, which is far slower
    little_work = any(groups <= most and taps <= most_taps for most, most_taps in _LITTLE_WORK)
    return little_work and spec.window.rank > 1 and is_plain


def labels_beat_zeros(gpu: Any, spec: Spec, arrays: Mapping[str, Shaped]) -> bool:
    """Whether our products are so near XLA's that its passes to clear holes and to scale decide."""
    ins, _, outs = channels(arrays)
    is_wide = min(ins, outs) > _WIDE_GROUP and ins % 8 == outs % 8 == 0 and spec.window.taps > 1
    return (
        gpu is not None
        and gpu.runs_wgmma
        and is_wide
        and value_dtype(arrays).itemsize == 2
        and max(spec.window.strides) == 1
    )


def repeats_beat_groups(
    platform: str, direction: Direction, spec: Spec, arrays: Mapping[str, Shaped]
) -> bool:
    """Whether a channel multiplier is faster as a depthwise call on repeated channels."""
    ins, _, outs = channels(arrays)
    if platform != "cuda" or spec.implementation is not None or spec.replaces_lax:
        return False
    if not ins == 1 < outs or max(spec.window.strides) > 1:
        return False
    if _slices_beat_multiplier(direction, spec, arrays):
        return False
    if value_dtype(arrays).itemsize > 2:
        return True  # its products would get no tensor cores
    return _is_narrow_multiplier(arrays) and not (direction == "forward" and _is_stem(arrays))


def mirror_is_faster(platform: str, spec: Spec, arrays: Mapping[str, Shaped]) -> bool:
    """Whether to compute a last layer's gradients with the kernels of a first layer."""
    is_automatic = platform == "cuda" and spec.implementation is None
    return is_automatic and spec.window.taps >= _FEW_TAPS and _is_last_layer(spec, arrays)


def xla_beats_untuned_kernels(spec: Spec, arrays: Mapping[str, Shaped]) -> bool:
    ins, _, outs = channels(arrays)
    return _has_own_operation(spec, arrays) or ins * outs >= _MANY_WEIGHTS
