"""Hypothesis strategies for problems, each aimed at what one kernel family takes."""

import math

from hypothesis import strategies as st

from tests.support.cases import Case

_FLOATS = ("float32", "bfloat16", "float16")
_PADDINGS = ("SAME", "SAME_LOWER", "VALID", "CIRCULAR", "REFLECT")
_LABELS = (None, "noise", "cells", "many", "mixed", "extremes")

# For each rank: the largest window, and how far an axis may exceed the window. They span more than
# one tile of every family, and keep the reference quick.
_WINDOWS, _SPARE = {1: 40, 2: 9, 3: 3}, {1: 300, 2: 36, 3: 6}


def _sizes(low, high):
    """Unlike ``st.integers``, this does not favour small values."""
    return st.sampled_from(range(low, high + 1))


@st.composite
def _geometry(draw, rank, window=None, strides=None, dilation=None, widths=None):
    """The fields of a `Case` that leave at least one output along each axis."""
    per_axis = lambda sizes: draw(st.tuples(*[sizes] * rank))
    window = per_axis(_sizes(1, _WINDOWS[rank]) if window is None else window)
    window = window if widths is None else (*window[:-1], draw(widths))
    strides = per_axis(st.sampled_from([1, 1, 2, 3]) if strides is None else st.just(strides))
    dilation = per_axis(st.sampled_from([1, 1, 2, 3]) if dilation is None else st.just(dilation))
    amounts = st.tuples(*[st.tuples(_sizes(-2, 5), _sizes(-2, 5))] * rank)
    padding = draw(st.sampled_from(_PADDINGS + ("CAUSAL",) * (rank == 1)) | amounts)
    spatial = []
    for axis in range(rank):
        extent = (window[axis] - 1) * dilation[axis] + 1
        if isinstance(padding, str):
            least = extent if padding == "VALID" else 1
        else:
            cropped = sum(-amount for amount in padding[axis] if amount < 0)
            least = max(extent - sum(padding[axis]), cropped + 1)
        spatial.append(least + draw(_sizes(0, _SPARE[rank])))
    return spatial, {"window": window, "strides": strides, "dilation": dilation, "padding": padding}


@st.composite
def cases(draw, family):
    """Problems that the CUDA family takes. "general" gives any problem."""
    rank, dtype = draw(_sizes(1, 3)), draw(st.sampled_from(_FLOATS))
    groups, ins, outs = draw(_sizes(1, 9) | _sizes(10, 140)), 1, 1
    if family == "sequence":
        geometry = _geometry(1, _sizes(1, 4) | _sizes(5, 32), strides=1)
    elif family == "toeplitz":
        geometry = _geometry(1, _sizes(1, 70) | _sizes(71, 257), strides=1, dilation=1)
        groups, dtype = 8 * (groups % 9 + 1), draw(st.sampled_from(_FLOATS[1:]))
    elif family == "stencil":
        groups, rank = draw(_sizes(1, 4)), max(rank, 2)
        widths = st.sampled_from(range(3, 16 if groups == 1 else 10, 2))
        geometry = _geometry(rank, _sizes(1, 16 if rank == 2 else 4), 1, 1, widths)
    elif family == "pixel":
        geometry, groups = _geometry(rank), draw(st.just(1) | _sizes(2, 20))
    elif family == "tiny":
        geometry = _geometry(min(rank, 2), _sizes(1, 7))
        groups = 4 * math.ceil(groups / 4)
    elif family == "small":
        geometry = _geometry(2, st.just(3), draw(_sizes(1, 2)), dilation=1)
        groups = 4 * math.ceil(groups / 4)
    elif family == "diagonal":
        sides = st.just(3 if rank == 3 else draw(st.sampled_from([3, 5, 7])))
        geometry = _geometry(max(rank, 2), sides, strides=1, dilation=1)
        groups = 8 * (groups % 9 + 1)
    elif family == "banded":
        geometry = _geometry(2, _sizes(1, 31), strides=1, dilation=1)
        groups, dtype = 2 * (groups % 12 + 1), draw(st.sampled_from(_FLOATS[1:]))
    elif family == "stem":
        geometry = _geometry(min(rank, 2), _sizes(1, 6))
        groups, ins, outs = 1, draw(_sizes(1, 4)), 8 * draw(_sizes(1, 20))
        dtype = draw(st.sampled_from(_FLOATS[1:]))
    else:
        geometry = _geometry(rank)
    if family in ("gemm", "general"):
        widths = _sizes(1, 9) | st.sampled_from([4, 8, 16, 24, 32, 33, 64, 72])
        ins = draw(widths)
        outs = draw(st.just(ins) | widths)
        groups = draw(_sizes(1, 144 // max(ins, outs, 8)))
    elif family == "strip":
        outs = draw(st.sampled_from([1, 1, 1, 2, 4, 16]))
        groups = math.ceil(groups / outs)
    elif family == "wide":
        ins, outs = (8 * draw(_sizes(1, 20)) for _ in range(2))
        groups, dtype = draw(_sizes(1, 160 // max(ins, outs))), draw(st.sampled_from(_FLOATS[1:]))
    spatial, fields = draw(geometry)
    labels = draw(st.sampled_from(_LABELS))
    return Case(
        (draw(_sizes(1, 3)), *spatial, groups * ins),
        groups=groups,
        out_channels=groups * outs,
        labels=labels,
        pad_label=labels and draw(st.sampled_from([None, 0, -1])),
        dtype=dtype,
        **fields,
    )


@st.composite
def layouts(draw, rank):
    """``dimension_numbers`` with the spatial axes in order, as strides and labels have them."""
    spatial = "XYZ"[:rank]

    def layout(others):
        order = iter(spatial)
        axes = draw(st.permutations(others + spatial))
        return "".join(axis if axis in others else next(order) for axis in axes)

    return layout("NC"), layout("OI"), layout("NC")
