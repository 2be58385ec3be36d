"""The forms in which XLA can run a plain primitive, and the work that each has to do."""

import math
from collections.abc import Mapping

from jax.export import is_symbolic_dim

from jax_rrconv._src.backends.native import Work
from jax_rrconv._src.backends.xla import Method
from jax_rrconv._src.core.slices import SHORT_WINDOW
from jax_rrconv._src.core.spec import (
    Direction,
    Op,
    Shaped,
    Spec,
    accumulator,
    channels,
    is_quantized,
    value_dtype,
)

# Longer windows take too long to compile if they are written out. A channel multiplier's slices
# serve all its filters, and a plane takes only a shift.
_MOST_MULTIPLIER_TAPS, _MOST_PLANES = 49, 81
# A temporary array may be this much larger than the largest of its call.
SPARE_BYTES = 64 << 20


def has_own_operation(arrays: Mapping[str, Shaped]) -> bool:
    """XLA's convolution knows no labels and cannot give int32 sums on a GPU.

    With one channel a group it is slower than a sum over taps.
    """
    return not ("regions" in arrays or is_quantized(arrays) or channels(arrays)[0] == 1)


def is_last_layer(spec: Spec, arrays: Mapping[str, Shaped]) -> bool:
    """Whether features become the few channels of an image or a field, on the same grid."""
    window, (ins, groups, outs) = spec.window, channels(arrays)
    if spec.replaces_lax or spec.holes or window.modes or is_quantized(arrays):
        return False
    return groups == 1 and outs <= 4 < ins and window.keeps_size and window.taps > 1


def _has_room_for_planes(spec: Spec, arrays: Mapping[str, Shaped]) -> bool:
    window, outs = spec.window, channels(arrays)[2]
    products = math.prod((*spec.batch_shape(arrays), *window.in_shape, window.taps, outs))
    spare = (
        size_in_bytes(arrays["x"])
        + SPARE_BYTES
        - products * accumulator(value_dtype(arrays)).itemsize
    )
    return window.taps <= _MOST_PLANES and not is_symbolic_dim(spare) and spare >= 0


def forms(
    direction: Direction, spec: Spec, arrays: Mapping[str, Shaped], partitioned: bool
) -> list[Method]:
    """The first suits any platform. ``partitioned`` says that XLA will split the call by itself."""
    window, (ins, groups, outs) = spec.window, channels(arrays)
    if spec.maximum:
        return ["maximum"]
    if spec.replaces_lax:
        return ["conv"]
    is_short = window.taps <= SHORT_WINDOW
    found: list[Method] = ["taps" if is_short else "loop"]
    # XLA gathers the operands of a grouped convolution.
    if has_own_operation(arrays) and not (partitioned and groups > 1):
        pointwise = window.taps == max(window.strides) == 1 and set(window.padding) == {(0, 0)}
        found = ["dot" if pointwise and groups == 1 else "conv"]
    elif is_short and not partitioned and window.taps > 1:
        if direction == "kernel_grad":
            found.append("loop")
        elif window.keeps_size and (ins if direction == "forward" else outs) > 1:
            found.append("products")
    if direction == "forward":
        if ins == 1 < outs and SHORT_WINDOW < window.taps <= _MOST_MULTIPLIER_TAPS:
            found.append("taps")
        if is_last_layer(spec, arrays) and _has_room_for_planes(spec, arrays):
            found.append("planes")
    return found


def size_in_bytes(array: Shaped) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def passes(count: float, moved_bytes: float) -> Work:
    """The work of elementwise operations, which XLA fuses into one pass for each result."""
    return Work("xla:passes", {"start": count, "bytes": moved_bytes}, {})


def compiling(form: Method, spec: Spec) -> Work:
    """A tap that is written out takes tens of milliseconds to compile.

    Spread over a hundred thousand calls, that is a part of a launch. It decides only tiny calls.
    """
    return passes(0 if form in ("conv", "dot") else min(spec.window.taps, SHORT_WINDOW) / 4, 0)


def work(form: Method, direction: Direction, op: Op, arrays: Mapping[str, Shaped]) -> Work:
    window, (ins, groups, outs) = op.spec.window, channels(arrays)
    batch, size = math.prod(op.spec.batch_shape(arrays)), value_dtype(arrays).itemsize
    transposed, sums = direction == "input_grad", direction == "kernel_grad"
    sources, results = (outs, ins) if transposed else (ins, outs)
    # Sums over taps spread a cotangent out with zeros.
    grid = window.in_shape if transposed and form != "conv" else window.out_shape
    pixels = batch * math.prod(grid)
    values = pixels * groups * results
    moved = sum(map(size_in_bytes, arrays.values()))
    moved += size * sum(map(math.prod, op.result_shapes(arrays).values()))
    # Unless it is fused with the others, each tap is a pass of its own.
    is_matrix = sources > 1
    is_loop = form == "loop" or (form == "maximum" and window.taps > SHORT_WINDOW)
    is_apart = is_loop or (form in ("taps", "products") and is_matrix)
    # cuDNN pads both ends alike, so XLA first writes a copy with any other padding.
    is_padded = form == "conv" and any(low != high for low, high in window.padding)
    counts = {
        "start": 1,
        "steps": window.taps if is_apart or (sums and form == "taps") else 0,
        "bytes": moved,
        "values": values,
        "copies": size
        * (
            batch * math.prod(window.in_shape) * groups * ins * is_padded + values * op.has_epilogue
        ),
        "passes" if is_apart else "taps": values * window.taps * (form not in ("conv", "dot")),
        "loads": pixels * groups * sources * window.taps * is_matrix,
        "products": values * window.taps * sources * is_matrix,
        "tiles": pixels * groups * window.taps * -(-sources // 32) * -(-results // 64) * is_matrix,
    }
    traits = {
        "transposed": transposed,
        "int8": size == 1,
        "half": size == 2,
        "double": size == 8,
        "labels": "regions" in arrays,
        "strides": math.log2(math.prod(window.strides)),
        "spread": transposed and max(window.strides) > 1,
        "dilated": max(window.dilation) > 1,
        "signal": window.rank == 1,
        "volume": window.rank == 3,
        "epilogue": op.has_epilogue,
        "smooth": op.spec.activation not in (None, "relu"),
        "widened": sums and op.spec.wide_gradients and size == 2,
        "grouped": groups > 1,
        "matrix": is_matrix,
        "multiplier": ins == 1 < outs,
        "narrow": math.log2(max(64 / (groups * results), 1)),
        "unaligned": (groups * results * size % 16, groups * sources * size % 16) != (0, 0),
        "window": math.log2(window.taps),
        # On a GPU XLA cuts a long sum into equal parts, and first pads both operands if it must.
        "ragged": sums and form == "dot" and pixels % 1024 != 0,
    }
    # XLA's libraries have fast kernels for ordinary layers, and quite other ones for the rest.
    multiple = 8 if groups == 1 else 64
    is_ordinary = ins % multiple == outs % multiple == 0 and size < 8
    is_ordinary &= max(window.dilation) == 1 and window.taps <= 32
    has_products = is_matrix and form in ("taps", "loop")
    is_other = not is_ordinary if form in ("conv", "dot") else has_products
    return Work(f"xla:{'other-' * is_other}{form} {'sums' if sums else 'gather'}", counts, traits)
