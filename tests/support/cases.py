"""The problems that the shared suite runs on every path."""

import dataclasses
import zlib

import jax
import jax.numpy as jnp
import numpy as np

import jax_rrconv as rr
from tests.support.paths import HALF_ONLY, cpu_paths, implementation, on_path
from tests.support.reference import Reference


@dataclasses.dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]  # (batch, *spatial, channels)
    window: tuple[int, ...]
    tuned: str = ""  # the tuned families that must take it; "xla" and "general" take everything
    groups: int | None = None  # None is depthwise
    out_channels: int | None = None
    strides: object = 1
    dilation: object = 1
    padding: object = "SAME"
    labels: str | None = "noise"
    pad_label: int | None = None
    dtype: str = "float32"
    only_tuned: bool = dataclasses.field(default=False, repr=False)  # others would add nothing

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def paths(self):
        return ([] if self.only_tuned else ["xla", "general"]) + self.tuned.split()

    def cpu_paths(self, every_set=False):
        depthwise = self.kernel_shape[-2:] == (1, self.shape[-1])
        few_channels = ["pixel"] * (self.kernel_shape[-2] == 1 and self.kernel_shape[-1] <= 16)
        methods = ["depthwise" if depthwise else "grouped", *few_channels]
        return cpu_paths(*methods, every_set=every_set)

    def on(self, path):
        """The case in a type that the path has."""
        return self.but(dtype="float16") if path in HALF_ONLY and self.dtype == "float32" else self

    def without(self, *families):
        return self.but(tuned=" ".join(f for f in self.tuned.split() if f not in families))

    @property
    def reference(self):
        return Reference(self.shape[1:-1], self.window, self.strides, self.padding, self.dilation)

    @property
    def kernel_shape(self):
        ins = self.shape[-1]
        return (*self.window, ins // (self.groups or ins), self.out_channels or ins)

    @property
    def out_shape(self):
        return (self.shape[0], *self.reference.out_shape, self.kernel_shape[-1])

    def rng(self, salt=0):
        return np.random.default_rng([zlib.crc32(repr(self).encode()), salt])

    def values(self, shape, salt, integers=False):
        """Already rounded to the case's type, so that the reference sees what the kernels see."""
        rng = self.rng(salt)
        values = rng.integers(-2, 3, shape) if integers else rng.standard_normal(shape)
        return values.astype(jnp.dtype(self.dtype))

    def regions(self, salt=0):
        rng, shape = self.rng(salt), self.shape[:-1]
        if self.labels is None:
            return None
        if self.labels == "cells":
            sites = rng.random((shape[0], 7, len(shape) - 1)) * shape[1:]
            offsets = np.moveaxis(np.indices(shape[1:]), 0, -1)[..., None, None, :] - sites
            return np.moveaxis((offsets**2).sum(-1).argmin(-1), -1, 0).astype(np.int32)
        if self.labels == "mixed":  # few labels on the left, hundreds on the right
            return rng.integers(
                np.where(np.arange(shape[-1]) < 32, 3, 300), size=shape, dtype=np.int32
            )
        if self.labels == "extremes":
            return rng.choice(np.array([-(2**31), -1, 0, 2**31 - 1], np.int32), shape)
        return rng.integers({"noise": 3, "many": 300}[self.labels], size=shape, dtype=np.int32)

    def operands(self, integers=False, salt=0):
        """x, kernel, dy and regions."""
        shapes = (self.shape, self.kernel_shape, self.out_shape)
        values = [self.values(s, 4 * salt + i + 1, integers) for i, s in enumerate(shapes)]
        return (*values, self.regions(4 * salt))

    def options(self, path):
        return {
            "strides": self.strides,
            "padding": self.padding,
            "kernel_dilation": self.dilation,
            "feature_group_count": self.groups or self.shape[-1],
            "implementation": implementation(path),
        }

    def conv(self, path, x, kernel, regions, out_regions=None, **options):
        options |= self.options(path)
        if regions is None and "normalize" not in options:
            return rr.grouped_conv(x, kernel, **options)
        return rr.region_conv(x, kernel, regions, out_regions, pad_label=self.pad_label, **options)

    def step(self, path, **options):
        """A function of x, kernel, dy and regions that gives y, dx and dkernel."""

        def step(x, kernel, dy, regions):
            y, pull = jax.vjp(
                lambda x, kernel: self.conv(path, x, kernel, regions, **options), x, kernel
            )
            return (y, *pull(dy))

        return step


def only_units(integers):
    """Clears all but 1 and -1, so that partial sums stay exact in bfloat16."""
    return np.where(abs(integers) == 1, integers, 0 * integers)


def on_all_paths(cases, cpu=True, every_set=False):
    return [
        on_path(path, case.on(path), name=name)
        for name, case in cases.items()
        for path in case.paths + (case.cpu_paths(every_set) if cpu else [])
    ]


def grouped(shape, window, groups, out_channels=None, **options):
    return Case(shape, window, "gemm", groups, out_channels, **options)


def wide(shape, window, groups, out_channels=None, **options):
    return Case(shape, window, "wide gemm", groups, out_channels, **options)


def stem(shape, window, out_channels, **options):
    return Case(shape, window, "stem gemm", 1, out_channels, **options)


def in_types(cases, *dtypes):
    return {
        f"{name}-{dtype}": case.but(dtype=dtype) for name, case in cases.items() for dtype in dtypes
    }


_ANY_3X3 = "tiny small strip"
_LONG = "toeplitz strip"
_3X3, _1D, _2D = f"stencil pixel {_ANY_3X3}", "sequence strip", "banded strip"

# Aimed at the edges of tiles, strips, chunks and channel slices.
DEPTHWISE = {
    "3x3": Case((2, 9, 13, 8), (3, 3), f"diagonal {_ANY_3X3}"),
    "3x3-no-labels": Case((2, 7, 7, 100), (3, 3), _ANY_3X3, labels=None),
    "3x3-valid": Case((1, 6, 19, 132), (3, 3), _ANY_3X3, padding="VALID", labels="extremes"),
    "3x3-wide-padding": Case((2, 4, 5, 4), (3, 3), _3X3, padding=((4, 0), (3, 5))),
    "3x3-cropped": Case((2, 9, 11, 4), (3, 3), _3X3, padding=((-2, 1), (-1, -2))),
    "3x3-one-pixel": Case((3, 1, 1, 4), (3, 3), _3X3),
    "3x3-stride-2": Case((2, 10, 18, 12), (3, 3), _ANY_3X3, strides=2, labels=None),
    "3x3-stride-2-odd": Case((2, 9, 17, 8), (3, 3), f"pixel {_ANY_3X3}", strides=2, pad_label=0),
    "3x3-stride-2-cropped": Case(
        (1, 12, 13, 4), (3, 3), f"pixel {_ANY_3X3}", strides=2, padding=((-1, 0), (2, -3))
    ),
    "4x4-stride-2": Case((2, 10, 17, 12), (4, 4), "small strip", strides=2, dtype="bfloat16"),
    "4x4-stride-2-cropped": Case(
        (1, 13, 12, 4),
        (4, 4),
        "small",
        strides=2,
        padding=((-1, 4), (2, -2)),
        pad_label=0,
        dtype="float16",
        only_tuned=True,
    ),
    "3x3-circular": Case((2, 5, 6, 4), (3, 3), _3X3, padding="CIRCULAR"),
    "3x3-one-channel": Case((2, 8, 17, 1), (3, 3), "stencil pixel strip"),
    "1x1": Case((2, 3, 5, 6), (1, 1), "pixel strip", strides=(1, 2)),
    "2x2-same-lower": Case((2, 6, 16, 6), (2, 2), _2D, padding="SAME_LOWER"),
    "5x5-three-channels": Case((2, 11, 15, 3), (5, 5), "stencil pixel strip", labels="cells"),
    "5x5-reflect": Case((2, 4, 9, 2), (5, 5), "pixel strip", padding="REFLECT", strides=(1, 2)),
    "5x4-unequal": Case((2, 9, 11, 20), (5, 4), "tiny strip", strides=(3, 2), dilation=(2, 3)),
    "2x7-cropped": Case(
        (3, 21, 23, 4), (2, 7), "pixel tiny strip", padding=((-2, 3), (9, -1)), pad_label=0
    ),
    "7x7": Case((2, 14, 17, 130), (7, 7), _2D, labels="cells", pad_label=2),
    "7x7-no-labels": Case((2, 7, 33, 96), (7, 7), f"tiny diagonal {_2D}", labels=None),
    "7x7-bands": Case(
        (1, 70, 37, 40), (7, 7), "diagonal", labels="cells", pad_label=2, only_tuned=True
    ),
    "3x3-bands": Case(
        (1, 70, 37, 40), (3, 3), "diagonal", labels="cells", pad_label=2, only_tuned=True
    ),
    "3x3-slices": Case((2, 7, 19, 72), (3, 3), "diagonal", labels=None, only_tuned=True),
    "5x5-large-regions": Case((1, 120, 90, 8), (5, 5), "diagonal", labels="cells", only_tuned=True),
    "7x7-large-regions": Case(
        (1, 150, 120, 8), (7, 7), "diagonal", labels="cells", pad_label=2, only_tuned=True
    ),
    "5x5-cropped": Case(
        (3, 9, 21, 8),
        (5, 5),
        "diagonal",
        padding=((-2, 9), (7, -1)),
        labels="extremes",
        only_tuned=True,
    ),
    "3x3x3": Case((2, 4, 11, 26, 16), (3, 3, 3), "diagonal", labels="cells", only_tuned=True),
    "9x9-many-labels": Case((2, 12, 32, 6), (9, 9), f"pixel {_2D}", labels="many"),
    "11x11-extreme-labels": Case(
        (1, 12, 20, 4), (11, 11), f"pixel {_2D}", labels="extremes", pad_label=-1
    ),
    "13x13": Case((1, 15, 35, 66), (13, 13), _2D),
    "15x15-seven-channels": Case((1, 17, 18, 7), (15, 15), "pixel strip", labels="cells"),
    "31x31": Case((1, 33, 34, 4), (31, 31), f"pixel {_2D}", labels="cells"),
    "31x31-over-image": Case((2, 5, 7, 2), (31, 31), f"pixel {_2D}"),
    "27x27-no-labels": Case((2, 14, 14, 16), (27, 27), _2D, labels=None),
    "15x15-mixed-tiles": Case((2, 35, 67, 8), (15, 15), _2D, labels="mixed", pad_label=1),
    "30x9-cropped": Case((1, 70, 45, 8), (30, 9), _2D, padding=((-3, 2), (-5, 1)), labels="cells"),
    "4x30-wide-padding": Case((1, 5, 70, 2), (4, 30), f"pixel {_2D}", padding=((40, 1), (2, 66))),
    "51x5": Case((1, 56, 9, 2), (51, 5), "pixel strip"),
    "5x51": Case((1, 6, 70, 2), (5, 51), "pixel strip", labels=None),
    "3x5-unequal": Case((2, 9, 12, 6), (3, 5), "pixel strip", strides=(2, 3), dilation=(3, 2)),
    "5x5-dilated": Case((1, 13, 70, 4), (5, 5), "pixel strip", dilation=(2, 4)),
    "4x6-shared-factor": Case(
        (2, 15, 41, 2), (4, 6), "pixel strip", strides=(2, 4), dilation=(4, 6)
    ),
    "7x7-stride-2": Case((2, 15, 40, 8), (7, 7), "pixel strip", strides=2, labels=None),
    "2x2-stride-over-window": Case(
        (2, 11, 23, 2), (2, 2), "pixel strip", strides=5, padding="VALID"
    ),
    "1d-causal": Case((2, 67, 8), (4,), _1D, padding="CAUSAL", labels="cells"),
    "1d-dilated": Case((2, 131, 12), (5,), _1D, dilation=16, labels=None),
    "1d-33-three-tiles": Case((2, 1030, 40), (33,), _LONG, labels="cells", pad_label=1),
    "1d-130-causal": Case((1, 600, 8), (130,), _LONG, padding="CAUSAL", labels="extremes"),
    "1d-257-cropped": Case((2, 300, 16), (257,), _LONG, padding=((-3, 290),), labels=None),
    "1d-32": Case((2, 49, 10), (32,), _1D, labels="cells", pad_label=0),
    "1d-long": Case((1, 1031, 132), (4,), _1D, padding="CAUSAL", pad_label=1),
    "1d-one-token": Case((3, 1, 7), (2,), f"pixel {_1D}", padding="CAUSAL"),
    "1d-cropped": Case((2, 90, 130), (3,), _1D, dilation=3, padding=((-20, -11),)),
    "1d-wide-padding": Case((2, 5, 4), (8,), f"pixel {_1D}", dilation=7, padding=((60, 23),)),
    "1d-15": Case((2, 300, 33), (15,), _1D, labels="extremes", dilation=2),
    "1d-31-documents": Case((2, 700, 6), (31,), _1D, labels="cells", pad_label=3),
    "1d-9-no-labels": Case((2, 150, 3), (9,), f"pixel {_1D}", labels=None, dilation=3),
    "1d-100": Case((1, 150, 2), (100,), "pixel strip", labels="cells"),
    "1d-strided": Case((2, 100, 5), (9,), "pixel strip", strides=2, padding=3),
    "grey-inner-tiles": Case(
        (1, 100, 200, 1), (7, 9), "stencil pixel", labels="cells", pad_label=2
    ),
    "rgb-inner-tiles-no-labels": Case((1, 70, 140, 3), (5, 5), "stencil pixel", labels=None),
    "grey-whole-tiles": Case((2, 34, 66, 1), (3, 3), "stencil pixel", padding="VALID", labels=None),
    "3x3-strips": Case((1, 75, 90, 3), (3, 3), "stencil", labels="cells", pad_label=1),
    "5x5-strips": Case((2, 30, 400, 1), (5, 5), "stencil pixel", labels="cells", pad_label=2),
    "5x5x5": Case((1, 6, 7, 12, 1), (5, 5, 5), "stencil pixel", labels="extremes"),
    "grey-quads": Case((2, 40, 72, 1), (6, 11), "stencil pixel", labels="extremes", pad_label=0),
    "grey-16x15": Case((1, 130, 260, 1), (16, 15), "stencil", labels="cells", only_tuned=True),
    "rgba-quads": Case((2, 50, 104, 4), (5, 9), "stencil", labels="cells", only_tuned=True),
    "flow-quads": Case(
        (2, 50, 100, 2), (4, 5), "stencil", labels="cells", pad_label=0, only_tuned=True
    ),
    "rgb-volume": Case(
        (1, 9, 50, 104, 3), (3, 2, 7), "stencil", labels="cells", pad_label=1, only_tuned=True
    ),
    "1d-folded": Case((2, 6500, 2), (21,), "pixel", labels="cells", pad_label=1),
    "3d": Case((2, 4, 5, 18, 4), (3, 3, 3), "stencil pixel strip"),
    "3d-unequal": Case(
        (1, 7, 6, 9, 3), (3, 2, 4), "pixel strip", strides=(2, 1, 2), dilation=(1, 3, 1)
    ),
}

# Aimed at the edges of row, channel and reduction tiles, and at groups that share a tile.
GROUPED = {
    "multiplier": grouped((2, 6, 7, 3), (3, 3), None, 9),
    "multiplier-no-labels": Case((2, 9, 4), (3,), "strip gemm", None, 8, labels=None, strides=2),
    "multiplier-8": Case((2, 19, 37, 11), (7, 5), "strip gemm", None, 88, strides=2, pad_label=1),
    "grouped": grouped((2, 7, 8, 12), (3, 2), 3, 6, dilation=(1, 2), pad_label=1),
    "grouped-no-labels": grouped((2, 7, 8, 12), (3, 3), 2, labels=None, padding=((-1, 2), (3, 0))),
    "grouped-3d": grouped((1, 4, 5, 6, 4), (2, 3, 2), 2, 2, strides=(1, 2, 3)),
    "dense": grouped((2, 6, 7, 5), (3, 3), 1, 7, strides=2),
    "dense-1d-no-labels": grouped((2, 11, 3), (4,), 1, labels=None, padding="CAUSAL", dilation=2),
    "90-to-45": grouped((1, 6, 6, 90), (2, 2), 45, 45, strides=2, dtype="float16"),
    "groups-of-4": grouped((2, 18, 21, 128), (3, 3), 32, labels=None),
    "groups-of-4-cells": grouped((2, 17, 19, 36), (3, 3), 9, labels="cells", pad_label=2),
    "groups-of-8": grouped((3, 14, 14, 72), (3, 3), 9, labels=None),
    "groups-of-8-stride-2": grouped((2, 19, 34, 64), (3, 3), 8, strides=2),
    "groups-of-24": grouped((3, 14, 14, 120), (3, 3), 5, labels=None),
    "groups-of-24-dilated": wide((1, 17, 18, 48), (3, 3), 2, dilation=(2, 3), labels="cells"),
    "groups-16-to-40": wide((2, 9, 20, 32), (5, 3), 2, 80, padding="VALID", labels="extremes"),
    "groups-of-8-7x7": wide((1, 20, 23, 16), (7, 7), 2, labels="cells", pad_label=0),
    "groups-of-8-1d": wide((2, 300, 24), (4,), 3, padding="CAUSAL", labels="cells", pad_label=1),
    "groups-of-8-3d": wide((2, 5, 6, 9, 16), (3, 3, 3), 2, strides=(2, 1, 1), dilation=(1, 2, 1)),
    "dense-128": wide((1, 17, 19, 128), (3, 3), 1, labels="cells"),
    "dense-72": wide((2, 9, 17, 72), (3, 3), 1, pad_label=0),
    "dense-64-to-136-no-labels": wide((2, 11, 12, 64), (3, 3), 1, 136, labels=None, strides=2),
    "groups-136-to-264": wide((1, 6, 7, 272), (2, 3), 2, 528, pad_label=1, only_tuned=True),
    "140-groups": wide(
        (1, 30, 32, 1120), (1, 2), 140, labels="cells", pad_label=1, only_tuned=True
    ),
    "dense-3-to-64": stem((2, 18, 33, 3), (3, 3), 64, labels=None),
    "dense-stem-7x7": stem((1, 33, 35, 3), (7, 7), 64, strides=2, labels="cells"),
    "dense-stem-9x8": stem(
        (2, 21, 40, 4), (9, 8), 40, strides=(3, 1), dilation=(1, 2), pad_label=1
    ),
    "dense-33-to-17": grouped((1, 17, 18, 33), (2, 3), 1, 17, padding=((-1, 3), (4, 0))),
    "dense-64-to-1": grouped((2, 7, 9, 64), (3, 3), 1, 1),
    "dense-1x1": wide((3, 7, 7, 264), (1, 1), 1, 40, labels=None),
    "dense-stride-over-window": wide((2, 17, 23, 16), (2, 2), 1, strides=(3, 4), padding="VALID"),
    # An input gradient takes the stride phases of these in one launch, of the last along one axis.
    "dense-4x4-stride-2": wide((2, 19, 22, 72), (4, 4), 1, 16, strides=2, pad_label=1),
    "groups-6x2-stride-3x2": wide(
        (1, 14, 9, 16), (6, 2), 2, strides=(3, 2), padding=((4, -1), (-1, 2)), only_tuned=True
    ),
    "groups-3x4-stride-2": grouped((2, 9, 11, 12), (3, 4), 3, strides=2, labels=None),
    # The wide family copies a long box in pieces, and each tap by itself under a stride over 8.
    "dense-long-window": wide((2, 700, 16), (9,), 1, dilation=30, only_tuned=True),
    "dense-stride-9": wide((2, 1500, 24), (11,), 1, 8, strides=9, pad_label=0, only_tuned=True),
    "dense-3x3x3-stride-2": wide((1, 7, 9, 18, 32), (3, 3, 3), 1, 72, strides=2, pad_label=2),
    # These are tiled as one line of pixels, through which the window's rows and chunks step.
    "dense-64-small-images": wide((9, 7, 7, 64), (3, 3), 1, only_tuned=True),
    "dense-3d-off-centre": wide(
        (3, 4, 5, 7, 48), (3, 4, 3), 1, 136, dilation=(1, 1, 2), padding=((0, 2), (4, -1), (1, 3))
    ),
    "dense-one-pixel": wide((3, 1, 1, 32), (3, 3), 1),
}
GEOMETRY = DEPTHWISE | GROUPED

# One small problem for each kind of kernel, for tests that multiply cases by something else.
TYPICAL = {
    "3x3": Case((2, 6, 7, 4), (3, 3), _3X3),
    "7x7": Case((2, 6, 18, 2), (7, 7), f"pixel {_2D}"),
    "5x5": Case((2, 6, 9, 8), (5, 5), "diagonal", only_tuned=True),
    "rgb": Case((2, 6, 8, 3), (2, 5), "stencil", only_tuned=True),
    "1d": Case((2, 21, 4), (4,), f"pixel {_1D}", padding="CAUSAL"),
    "1d-long": Case((2, 37, 8), (17,), "toeplitz", only_tuned=True),
    "grouped": grouped((2, 5, 6, 4), (2, 3), 2, 6, strides=(1, 2)),
    "groups-of-8": wide((2, 5, 6, 16), (2, 2), 2, only_tuned=True),
}
