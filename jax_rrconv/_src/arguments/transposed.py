"""The geometry and the kernel of a transposed convolution, as ``lax.conv_transpose`` has them."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jax_rrconv._src.arguments.geometry import IntsLike, PaddingLike, parse_window
from jax_rrconv._src.arguments.layout import Layout
from jax_rrconv._src.core.transposed import transpose_weights
from jax_rrconv._src.core.window import Window


def _named_axis(name: str, extent: int, stride: int, transpose_kernel: bool) -> tuple[int, int]:
    """The padding of the convolution that leads back."""
    overlap = max(extent - stride, 0)
    if name == "VALID":
        return 0, min(extent - stride, 0)
    # Flax centres an uneven overlap the other way for a circular, transposed kernel.
    low = (overlap + (name == "CIRCULAR" and transpose_kernel)) // 2
    return low, extent - stride - low


def parse_transposed_window(
    x_shape: Sequence[int],
    shape: Sequence[int],
    strides: IntsLike | None,
    padding: PaddingLike,
    kernel_dilation: IntsLike | None,
    transpose_kernel: bool = False,
) -> Window:
    """The window of the convolution from the result's grid to that of x."""
    # Numbers pad x after it has been spread out by the stride, so they may crop more than x has.
    w = parse_window(x_shape, shape, strides, "VALID", kernel_dilation)
    if 0 in w.in_shape:
        raise ValueError(f"x has the empty spatial shape {w.in_shape}, which cannot be spread out.")
    spread = [(size - 1) * stride + 1 for size, stride in zip(w.in_shape, w.strides, strict=True)]
    if not isinstance(padding, str):
        around = parse_window(spread, shape, 1, padding, 1).padding
        pairs = dataclasses.replace(w, padding=around).transposed_padding
    elif padding.upper() in ("SAME", "VALID", "CIRCULAR"):
        axes = zip(w.extent, w.strides, strict=True)
        pairs = tuple(_named_axis(padding.upper(), *axis, transpose_kernel) for axis in axes)
    else:
        raise ValueError(f"padding={padding!r} must be SAME, VALID, CIRCULAR or numbers.")
    sizes = tuple(n + e - 1 - sum(pair) for n, e, pair in zip(spread, w.extent, pairs, strict=True))
    if not all(0 <= size <= 2**30 for size in sizes):
        raise ValueError(
            f"strides={strides!r} and padding={padding!r} give the result the spatial shape "
            f"{sizes}; each size must be from 0 to 2^30."
        )
    return dataclasses.replace(w, in_shape=sizes, padding=pairs)


def check_transposed_modes(window: Window) -> None:
    for axis, mode in enumerate(window.modes):
        if mode != "zeros" and not (mode == "wrap" and window.lines_up(axis)):
            raise ValueError(
                f"a transposed convolution cannot have padding_mode {mode!r} on axis {axis}. "
                "It takes 'zeros', or 'wrap' where the result is x times the stride, as with SAME."
            )


def untransposed(kernel: jax.Array, x: jax.Array, layout: Layout, groups: int) -> jax.Array:
    """From ``(*window, out // groups, in)`` to ``(*window, in // groups, out)``, in the layout."""
    ordered, ins = kernel.transpose(layout.kernel), x.shape[layout.x[-1]]
    *window, outs, found = ordered.shape
    if found != ins or groups < 1 or ins % groups:
        raise ValueError(
            f"with transpose_kernel=True the kernel's axes are (*window, out_channels // "
            f"feature_group_count, in_channels). It has {found} input channels and x has {ins}, "
            f"which must be equal and a multiple of feature_group_count={groups}."
        )
    turned = transpose_weights(ordered.reshape(*window, outs, groups, ins // groups), layout.rank)
    return turned.reshape(*window, ins // groups, groups * outs).transpose(
        np.argsort(layout.kernel)
    )
