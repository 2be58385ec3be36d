"""The problems that are timed."""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Inputs(NamedTuple):
    x: jax.Array
    kernel: jax.Array
    bias: jax.Array | None = None
    mlp: tuple[jax.Array, jax.Array] | None = None
    regions: jax.Array | None = None  # or the mask
    residual: jax.Array | None = None  # or a mixer's token_kernel


class Mixer(NamedTuple):
    """Slices of `width` channels of x, each given by its first, and then other options."""

    width: int
    channels: int = 0
    in_gate: int | None = None
    out_gate: int | None = None
    skip: int | None = None
    split: tuple[int, ...] | None = None
    l2_norm: Any = None
    token_head: int | None = None  # the channels that share the taps of a token_kernel

    def slices(self) -> dict[str, Any]:
        firsts = {name: getattr(self, name) for name in ("channels", "in_gate", "out_gate", "skip")}
        return {
            n: slice(first, first + self.width) for n, first in firsts.items() if first is not None
        }


def _boxes(count: int, spatial: list[int], key: jax.Array) -> jax.Array:
    """A grid of ``count`` boxes of unequal sizes, between which -1 fills about 4% of each axis."""
    side, labels, is_gap = round(count ** (1 / len(spatial))), jnp.int32(0), jnp.bool(False)
    keys = jax.random.split(key, len(spatial))
    for own, size, index in zip(keys, spatial, jnp.indices(spatial, sparse=True), strict=True):
        cuts = (
            (jnp.arange(1, side) + jax.random.uniform(own, (side - 1,), minval=-0.3, maxval=0.3))
            * size
            / side
        )
        box = jnp.searchsorted(cuts, index)
        labels = labels * side + box
        is_gap |= box != jnp.searchsorted(cuts, index + 0.04 * size / max(side - 1, 1))
    return jnp.where(is_gap, -1, labels)


@dataclasses.dataclass(frozen=True)
class Workload:
    shape: tuple[int, ...]  # (batch, *spatial, channels)
    window: tuple[int, ...]
    dtype: str
    labels: str | None = None
    label_count: int = 0  # noise: labels; cells: sites; canvas: boxes; packed: the mean length
    groups: int | None = None  # None is depthwise
    stride: int = 1
    dilation: int = 1
    padding: str = "SAME"
    activation: str | None = None  # implies a bias
    residual: bool = False  # whether one is added before the activation; needs SAME padding
    block: bool = False  # whether the rest of a ConvNeXt block follows the convolution
    out_channels: int | None = None  # None is as many as come in
    density: float | None = None  # the share of each image's patches that a mask keeps
    patch: int = 16  # the side of those patches
    pool: int | None = None  # the window and stride of a max pool
    normalize: str | None = None
    partial: bool = False  # whether the mask is of the inputs, for partial_conv
    mixer: Mixer | None = None  # for causal_conv1d, whose parameters are float32
    # "transpose" for region_conv_transpose, whose labels lie on the result's grid, or "max" for
    # region_pool, which ignores the kernel.
    resampling: str | None = None
    # "mean" for region_reduce, or "norm" for region_norm, whose scale is the kernel and whose
    # `groups` are its own. The window is all ones, and `label_count` counts the regions.
    statistic: str | None = None
    channels_first: bool = False  # how x and the result lie in memory, whatever `shape` says

    def but(self, **changes: Any) -> "Workload":
        return dataclasses.replace(self, **changes)

    @property
    def group_count(self) -> int:
        return self.groups or self.channels

    @property
    def channels(self) -> int:
        return self.mixer.width if self.mixer else self.shape[-1]

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        if self.statistic:
            return (*self.window, 1, self.channels)
        return (*self.window, self.channels // self.group_count, self.out_channels or self.channels)

    @property
    def is_matmul(self) -> bool:
        return self.window == (1,) and self.groups == 1 and not (self.statistic or self.labels)

    @property
    def has_patches(self) -> bool:
        """Whether the windows of a dense layer tile its input."""
        tiles = set(self.window) == {self.stride} and self.dilation == 1 and self.padding == "VALID"
        return tiles and self.groups == 1 and not self.resampling

    @property
    def pad_label(self) -> int | None:
        return -1 if self.labels == "canvas" else None

    @property
    def is_quantized(self) -> bool:
        return self.dtype == "int8"

    @property
    def scales(self) -> dict[str, Any]:
        """For int8: real inputs and sums have a variance near 1."""
        terms = math.prod(self.kernel_shape[:-1])
        return {"x_scale": 1 / 74, "kernel_scale": 1 / 74 / math.sqrt(terms), "out_scale": 1 / 32}

    def _mask(self, key: jax.Array, density: float) -> jax.Array:
        batch, *spatial, _ = self.shape
        grid = [-(-size // self.patch) for size in spatial]
        ranks = jnp.argsort(jax.random.uniform(key, (batch, math.prod(grid))))
        mask = (ranks < round(density * math.prod(grid))).reshape(batch, *grid)
        for axis in range(1, mask.ndim):
            mask = mask.repeat(self.patch, axis)
        return mask[:, *map(slice, spatial)]

    def _regions(self, key: jax.Array) -> jax.Array | None:
        batch, *spatial, _ = self.shape
        spatial = [
            size * (self.stride if self.resampling == "transpose" else 1) for size in spatial
        ]
        if self.density is not None:
            return self._mask(key, self.density)
        if self.labels == "noise":
            return jax.random.randint(key, (batch, *spatial), 0, self.label_count)
        if self.labels == "packed":
            return jnp.cumsum(jax.random.bernoulli(key, 1 / self.label_count, (batch, *spatial)), 1)
        if self.labels == "canvas":
            return jax.vmap(partial(_boxes, self.label_count, spatial))(
                jax.random.split(key, batch)
            )
        if self.labels == "cells":  # a Voronoi map
            sites = jax.random.uniform(key, (batch, self.label_count, len(spatial))) * jnp.array(
                spatial
            )
            offsets = jnp.stack(jnp.indices(spatial), -1)[..., None, None, :] - sites
            return jnp.moveaxis(jnp.square(offsets).sum(-1).argmin(-1), -1, 0).astype("int32")
        return None

    def _mlp(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        channels = self.shape[-1]
        widen = jax.random.normal(key, (channels, 4 * channels), self.dtype) / channels**0.5
        return widen, widen[::-1].T / 2

    def inputs(self) -> Inputs:
        keys, kernel_shape = jax.random.split(jax.random.key(0), 5), self.kernel_shape
        channels = kernel_shape[-1]
        if self.is_quantized:
            return Inputs(
                jax.random.randint(keys[1], self.shape, -128, 128).astype(jnp.int8),
                jax.random.randint(keys[0], kernel_shape, -128, 128).astype(jnp.int8),
                jax.random.randint(keys[2], (channels,), -5000, 5000),
            )
        kernel = jax.random.normal(keys[0], kernel_shape) / math.sqrt(math.prod(kernel_shape[:-1]))
        kernel = abs(kernel) if self.normalize == "weight" else kernel
        parameters = "float32" if self.mixer or self.statistic else self.dtype
        out_shape = (self.shape[0], *(-(-n // self.stride) for n in self.shape[1:-1]), channels)
        residual = out_shape if self.residual else None
        if self.mixer and self.mixer.token_head:
            residual = (*self.shape[:-1], *self.window, channels // self.mixer.token_head)
        return Inputs(
            jax.random.normal(keys[1], self.shape).astype(self.dtype),
            kernel.astype(parameters),
            jax.random.normal(keys[2], (channels,), parameters) if self.activation else None,
            self._mlp(keys[4]) if self.block else None,
            self._regions(keys[3]),
            jax.random.normal(keys[4], residual, self.dtype) if residual else None,
        )


def mge(size: int, dtype: str) -> Workload:
    """The shape and labels of MegEngine's own benchmark."""
    return Workload((64, 32, 32, 384), (size, size), dtype, "noise", 3)


MGE = {f"mge-k{k}-{t}": mge(k, t) for t in ("float32", "bfloat16") for k in (3, 7, 13, 31)}
DEPTHWISE = MGE | {
    "convnext": Workload((128, 56, 56, 96), (7, 7), "bfloat16", "cells", 32),
    "replk": Workload((32, 56, 56, 128), (31, 31), "bfloat16", "cells", 32),
    "photo": Workload((4, 512, 512, 32), (15, 15), "float32", "cells", 32),
    "packed": Workload(
        (8, 4096, 4096), (4,), "bfloat16", "packed", 500, padding="CAUSAL", activation="silu"
    ),
    "dilated-1d": Workload((32, 4096, 512), (5,), "float32", dilation=16),
    "mobilenet-s2": Workload(
        (128, 112, 112, 96), (3, 3), "bfloat16", stride=2, activation="hard_swish"
    ),
}
GROUPED = {
    "dense-region": Workload((32, 56, 56, 128), (3, 3), "bfloat16", "cells", 32, groups=1),
    "resnext-4": Workload((128, 56, 56, 128), (3, 3), "bfloat16", groups=32, activation="relu"),
    "resnext-8": Workload((128, 28, 28, 256), (3, 3), "bfloat16", groups=32, activation="relu"),
    "regnet-24": Workload((256, 14, 14, 576), (3, 3), "bfloat16", groups=24, activation="relu"),
    "masked": Workload((8, 256, 256, 128), (3, 3), "bfloat16", groups=1, density=0.1),
    "pool-stem": Workload(
        (64, 224, 224, 3), (3, 3), "bfloat16", groups=1, activation="relu", out_channels=64, pool=2
    ),
    "pool-mid": Workload(
        (64, 112, 112, 64), (3, 3), "bfloat16", groups=1, activation="relu", pool=2
    ),
}
FEW_CHANNELS = {
    "grey-3": Workload((8, 2048, 2048, 1), (3, 3), "float32", "cells", 32),
    "grey-15": Workload((8, 2048, 2048, 1), (15, 15), "float32", "cells", 32),
    "rgb-7": Workload((16, 1024, 1024, 3), (7, 7), "float32", "cells", 32),
    "vol-1": Workload((1, 256, 256, 256, 1), (5, 5, 5), "float32", "cells", 32),
}
_PARTIAL = Workload(
    (16, 64, 64, 256),
    (3, 3),
    "bfloat16",
    groups=1,
    activation="relu",
    density=0.4,
    patch=8,
    partial=True,
)
NORMALIZED = {
    "grey-15-weight": FEW_CHANNELS["grey-15"].but(normalize="weight"),
    "rgb-7-weight": FEW_CHANNELS["rgb-7"].but(normalize="weight"),
    "cnx-count": DEPTHWISE["convnext"].but(normalize="count"),
    "groups-weight": GROUPED["dense-region"].but(groups=32, normalize="weight"),
    "partial-mid": _PARTIAL,
    "partial-stem": _PARTIAL.but(shape=(16, 512, 512, 3), window=(7, 7), stride=2, out_channels=64),
}
FLOAT64 = {"ocean-f64": Workload((16, 1024, 1024, 1), (3, 3), "float64", "cells", 32)}
MIXERS = {
    "packed-mixed": DEPTHWISE["packed"].but(mixer=Mixer(4096)),
    "mamba2": DEPTHWISE["packed"].but(shape=(8, 4096, 8512), mixer=Mixer(4352, channels=4096)),
    "lfm2": DEPTHWISE["packed"].but(
        shape=(8, 4096, 6144), window=(3,), activation=None, mixer=Mixer(2048, 4096, 0, 2048)
    ),
    "canon": DEPTHWISE["packed"].but(mixer=Mixer(4096, skip=0)),
    "unit-heads": DEPTHWISE["packed"].but(mixer=Mixer(4096, l2_norm=128)),
    "deltanet": DEPTHWISE["packed"].but(
        shape=(8, 4096, 12288),
        mixer=Mixer(8192, split=(2048, 2048, 4096), l2_norm=(128, 128, None)),
    ),
    "dilated-skip": DEPTHWISE["packed"].but(dilation=3, mixer=Mixer(4096, skip=0)),
    "dynamic": DEPTHWISE["packed"].but(activation=None, mixer=Mixer(4096, skip=0, token_head=128)),
} | {
    f"lm-k{k}": DEPTHWISE["packed"].but(shape=(8, 8192, 1024), window=(k,), activation=None)
    for k in (31, 128)
}
# The sweep's worst calls for our kernels, against plain JAX.
LOSSES = {
    "signal-12": Workload((3, 441000, 12), (3,), "float32"),
    "grey-3-s2": Workload(
        (289, 256, 256, 1), (3, 3), "float32", "cells", 200, stride=2, normalize="weight"
    ),
    "rgba-7-s2": Workload((26, 480, 640, 4), (7, 7), "float32", stride=2),
    "signal-2-dilated": Workload((1, 441000, 2), (3,), "float32", dilation=8),
    "flow-3": Workload((4, 480, 640, 2), (3, 3), "float32", "cells", 200),
    "rgb-3-s2-weight": Workload(
        (128, 256, 256, 3), (3, 3), "float32", "cells", 200, stride=2, normalize="weight"
    ),
    "depth-head": Workload(
        (1, 256, 256, 64), (1, 1), "bfloat16", "cells", 8, groups=1, out_channels=1
    ),
    "filter-bank-s2": Workload(
        (20, 256, 256, 3), (7, 7), "float32", "cells", 8, groups=3, stride=2, out_channels=12
    ),
    "filter-bank-24": Workload(
        (16, 256, 256, 3), (7, 7), "float32", "cells", 8, groups=3, stride=2, out_channels=24
    ),
    "mobile-planar": Workload(
        (22, 14, 14, 384), (3, 3), "float32", activation="gelu", residual=True, channels_first=True
    ),
    "filter-bank-planar": Workload(
        (34, 256, 256, 3), (3, 3), "bfloat16", groups=3, out_channels=12, channels_first=True
    ),
    "flow-head": Workload((4, 128, 128, 128), (7, 7), "bfloat16", "cells", 8, 1, out_channels=2),
    "frames-s2": Workload((24, 8, 14, 14, 256), (3, 1, 1), "float32", "cells", 16, 1, stride=2),
    "small-mixer": Workload(
        (39, 128, 768), (2,), "bfloat16", "packed", 500, padding="CAUSAL", mixer=Mixer(768, skip=0)
    ),
    "skip-mixer": Workload(
        (1, 8192, 2048),
        (2,),
        "bfloat16",
        "packed",
        500,
        padding="CAUSAL",
        mixer=Mixer(2048, skip=0),
    ),
    "vol-3": Workload((3, 96, 96, 96, 1), (3, 3, 3), "float32"),
}
_UP = Workload((32, 56, 56, 128), (4, 4), "bfloat16", "cells", 32, stride=2, resampling="transpose")
NETWORKS = {
    "up-dense": _UP.but(groups=1, out_channels=64),
    "up-depthwise": _UP,
    "pool-region": _UP.but(shape=(64, 112, 112, 64), window=(3, 3), resampling="max"),
}
_UNLABELLED = DEPTHWISE["convnext"].but(labels=None)
MIDDLE_WINDOWS = {
    "cnx-56": _UNLABELLED,
    "cnx-14": _UNLABELLED.but(shape=(128, 14, 14, 384)),
    "cnx-7": _UNLABELLED.but(shape=(128, 7, 7, 768)),
    "dw-5x5": Workload((128, 28, 28, 240), (5, 5), "bfloat16", activation="silu"),
    # Masked pretraining hides 32x32 pixels at a time, which is 8x8 in ConvNeXt's first stage.
    "fcmae": _UNLABELLED.but(density=0.4, patch=8),
    "vol-k3": Workload((2, 64, 64, 64, 32), (3, 3, 3), "bfloat16", "cells", 32),
}
DENSE = {
    "dense-64": GROUPED["dense-region"].but(shape=(32, 112, 112, 64)),
    "dense-512": GROUPED["dense-region"].but(shape=(128, 14, 14, 512)),
}


def packed_layer(shape: tuple[int, ...], outs: int, size: int, stride: int = 1) -> Workload:
    """A dense layer on a canvas of pictures, clips or volumes. Patches have VALID padding."""
    rank = len(shape) - 2
    workload = Workload(shape, (size,) * rank, "bfloat16", "canvas", (6, 4, 8)[rank - 1], 1, stride)
    return workload.but(out_channels=outs, padding="VALID" if size == stride else "SAME")


LAYERS = {
    "vit-patch": packed_layer((16, 896, 896, 3), 1024, 14, 14),
    "patchify": packed_layer((16, 640, 640, 3), 96, 4, 4),
    "downsample": packed_layer((16, 160, 160, 96), 192, 2, 2),
    "resnet-1x1": packed_layer((16, 160, 160, 64), 256, 1),
    "resnet-3x3-s2": packed_layer((16, 160, 160, 128), 128, 3, 2),
    "resnet-3x3-512": packed_layer((16, 20, 20, 512), 512, 3),
    "sd-unet-1280": packed_layer((8, 32, 32, 1280), 1280, 3),
    "nnunet-s2": packed_layer((2, 64, 128, 128, 32), 64, 3, 2),
    "w2v-first": packed_layer((8, 480000, 1), 512, 10, 5).but(padding="VALID"),
    "w2v-s2": packed_layer((8, 48000, 512), 512, 3, 2).but(padding="VALID", activation="gelu"),
    "codec-k7": packed_layer((8, 240000, 64), 64, 7).but(dilation=3),
}
GROUP_WIDTHS = {
    f"group-width-{width}": Workload(
        (32, 56, 56, 128), (3, 3), "bfloat16", "cells", 32, 128 // width
    )
    for width in (2, 4, 8, 16)
}
# Where XLA's convolution is close: run with `--with native lax`.
CROSSOVER = {
    f"width-{width}-no-labels": GROUPED["resnext-8"].but(
        shape=(64, 28, 28, 384), groups=384 // width
    )
    for width in (32, 48, 64, 128)
} | {
    "dense-no-labels": GROUPED["dense-region"].but(labels=None),
    "dense-32-no-labels": Workload((64, 56, 56, 32), (3, 3), "bfloat16", groups=1),
    "stem-no-labels": GROUPED["pool-stem"].but(pool=None),
    "stem-7x7-no-labels": GROUPED["pool-stem"].but(pool=None, window=(7, 7), stride=2),
}
FLOAT32 = {
    f"{name}-float32": GROUPED[name].but(dtype="float32") for name in ("dense-region", "resnext-8")
}
DENSITY = {
    f"{name}-{percent}": workload.but(density=percent / 100)
    for name, workload, percents in (
        ("masked-blocks", GROUPED["masked"], (2, 10, 25, 50, 100)),
        ("masked-pixels", GROUPED["masked"].but(patch=1), (2, 10, 50)),
        ("masked-convnext", MIDDLE_WINDOWS["fcmae"], (10, 100)),
    )
    for percent in percents
}
INT8 = {
    f"int8-{name}": workload.but(dtype="int8", labels=None, activation="relu")
    for name, workload in {
        "dense": GROUPED["dense-region"],
        "resnext-4": GROUPED["resnext-4"],
        "regnet-24": GROUPED["regnet-24"],
        "depthwise": mge(3, "int8"),
    }.items()
}
MATMUL = {
    f"matmul-{m}x{k}x{n}-{dtype}": Workload((1, m, k), (1,), dtype, groups=1, out_channels=n)
    for m, k, n, dtype in (
        (4096, 4096, 4096, "bfloat16"),
        (100352, 128, 512, "bfloat16"),
        (4096, 1024, 1024, "float32"),
    )
}

BLOCKS = {
    "convnext-block": DEPTHWISE["convnext"].but(block=True),
    "convnext-block-no-labels": DEPTHWISE["convnext"].but(block=True, labels=None),
}
WINDOWS = {
    f"mge-k{k}-{t}": mge(k, t)
    for t in ("float32", "bfloat16")
    for k in (3, 5, 7, 9, 13, 17, 21, 27, 31)
}
_CONVNEXT, _REPLK, _PACKED = (DEPTHWISE[name] for name in ("convnext", "replk", "packed"))
NEIGHBOURS = {
    "window-51x5": _REPLK.but(window=(51, 5)),
    "window-5x51": _REPLK.but(window=(5, 51)),
    "image-14": _CONVNEXT.but(shape=(128, 14, 14, 384), label_count=8),
    "image-7": _CONVNEXT.but(shape=(128, 7, 7, 768), label_count=4),
    "image-14-k27-no-labels": _REPLK.but(shape=(64, 14, 14, 512), window=(27, 27), labels=None),
    "channels-100": mge(13, "bfloat16").but(shape=(64, 32, 32, 100)),
    "channels-3": DEPTHWISE["photo"].but(shape=(4, 512, 512, 3)),
    "batch-1": _CONVNEXT.but(shape=(1, 56, 56, 96)),
    "batch-1-k3-no-labels": Workload((1, 56, 56, 96), (3, 3), "bfloat16"),
    "float16": mge(13, "float16"),
    "superpixels-500": DEPTHWISE["photo"].but(label_count=500),
    "noise-300": mge(13, "bfloat16").but(label_count=300),
    "k3-no-labels": mge(3, "bfloat16").but(labels=None),
    "k5-no-labels": mge(5, "bfloat16").but(labels=None),
    "k5-stride-2-no-labels": Workload((128, 56, 56, 144), (5, 5), "bfloat16", stride=2),
    "k3-dilated-no-labels": Workload((16, 64, 64, 256), (3, 3), "bfloat16", dilation=6),
    "replk-no-labels": _REPLK.but(labels=None),
    "packed-odd": _PACKED.but(shape=(3, 4099, 1001)),
    "conformer": _PACKED.but(shape=(64, 1000, 512), window=(32,), padding="SAME"),
}


def _tenfold(name: str) -> dict[str, Workload]:
    w = (DEPTHWISE | GROUPED)[name]
    batch, *spatial, channels = w.shape
    larger = [10 * spatial[0]] if len(spatial) == 1 else [5 * spatial[0], 2 * spatial[1]]
    return {
        f"{name}-tenfold-batch": w.but(shape=(10 * batch, *spatial, channels)),
        f"{name}-tenfold-area": w.but(shape=(batch, *larger, channels)),
    }


# A workload for each family that takes large problems.
_SCALED = (
    "packed",
    "mge-k3-bfloat16",
    "mge-k7-bfloat16",
    "mge-k13-bfloat16",
    "resnext-8",
    "dense-region",
)
SCALING = {title: w for name in _SCALED for title, w in _tenfold(name).items()}
_NORM = Workload(
    (8, 128, 128, 320), (1, 1), "bfloat16", "canvas", 4, 32, activation="silu", statistic="norm"
)
_MEAN = Workload((16, 160, 160, 144), (1, 1), "bfloat16", "canvas", 4, statistic="mean")
STATISTICS = {
    "group-norm": _NORM,
    "group-norm-vae": _NORM.but(shape=(2, 1024, 1024, 128)),
    "time-norm": _NORM.but(shape=(8, 96000, 512), window=(1,), label_count=6, groups=512),
    "squeeze": _MEAN,
    "superpixel-mean": Workload(
        (8, 512, 512, 64), (1, 1), "float32", "cells", 32, statistic="mean"
    ),
}

SUITES = {
    "mge": MGE,
    "depthwise": DEPTHWISE,
    "few-channels": FEW_CHANNELS,
    "normalized": NORMALIZED,
    "float64": FLOAT64,
    "mixers": MIXERS,
    "statistics": STATISTICS,
    "networks": NETWORKS,
    "middle-windows": MIDDLE_WINDOWS,
    "losses": LOSSES,
    "windows": WINDOWS,
    "neighbours": NEIGHBOURS,
    "blocks": BLOCKS,
    "grouped": GROUPED,
    "dense": DENSE,
    "layers": LAYERS,
    "group-widths": GROUP_WIDTHS,
    "grouped-float32": FLOAT32,
    "crossover": CROSSOVER,
    "density": DENSITY,
    "int8": INT8,
    "matmul": MATMUL,
    "scaling": SCALING,
}
WORKLOADS = {name: workload for suite in SUITES.values() for name, workload in suite.items()}
