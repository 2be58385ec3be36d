"""The problems that are timed."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Inputs(NamedTuple):
    x: jax.Array
    kernel: jax.Array
    bias: jax.Array | None
    mlp: tuple[jax.Array, jax.Array] | None
    regions: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Workload:
    shape: tuple[int, ...]  # (batch, *spatial, channels)
    window: tuple[int, ...]
    dtype: str
    labels: str | None = None
    label_count: int = 0  # noise: distinct labels; cells: sites an image; packed: mean length
    groups: int | None = None  # None is depthwise
    stride: int = 1
    dilation: int = 1
    padding: str = "SAME"
    activation: str | None = None  # implies a bias
    block: bool = False  # whether the rest of a ConvNeXt block follows the convolution

    def but(self, **changes: Any) -> "Workload":
        return dataclasses.replace(self, **changes)

    @property
    def group_count(self) -> int:
        return self.groups or self.shape[-1]

    def _regions(self, key: jax.Array) -> jax.Array | None:
        batch, *spatial, _ = self.shape
        if self.labels == "noise":
            return jax.random.randint(key, (batch, *spatial), 0, self.label_count)
        if self.labels == "packed":
            return jnp.cumsum(jax.random.bernoulli(key, 1 / self.label_count, (batch, *spatial)), 1)
        if self.labels == "cells":  # a Voronoi map
            sites = jax.random.uniform(key, (batch, self.label_count, len(spatial))) * jnp.array(
                spatial
            )
            offsets = jnp.stack(jnp.indices(spatial), -1)[..., None, None, :] - sites
            return jnp.moveaxis(jnp.square(offsets).sum(-1).argmin(-1), -1, 0)
        return None

    def _mlp(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        channels = self.shape[-1]
        widen = jax.random.normal(key, (channels, 4 * channels), self.dtype) / channels**0.5
        return widen, widen[::-1].T / 2

    def inputs(self) -> Inputs:
        keys, channels = jax.random.split(jax.random.key(0), 5), self.shape[-1]
        kernel_shape = (*self.window, channels // self.group_count, channels)
        kernel = jax.random.normal(keys[0], kernel_shape) / math.sqrt(math.prod(kernel_shape[:-1]))
        return Inputs(
            jax.random.normal(keys[1], self.shape).astype(self.dtype),
            kernel.astype(self.dtype),
            jax.random.normal(keys[2], (channels,), self.dtype) if self.activation else None,
            self._mlp(keys[4]) if self.block else None,
            self._regions(keys[3]),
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
}
GROUP_WIDTHS = {
    f"group-width-{width}": Workload(
        (32, 56, 56, 128), (3, 3), "bfloat16", "cells", 32, 128 // width
    )
    for width in (2, 4, 8, 16)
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
    "image-7-no-labels": _CONVNEXT.but(shape=(128, 7, 7, 768), labels=None),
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
    "convnext-no-labels": _CONVNEXT.but(labels=None),
    "replk-no-labels": _REPLK.but(labels=None),
    "packed-odd": _PACKED.but(shape=(3, 4099, 1001)),
    "conformer": _PACKED.but(shape=(64, 1000, 512), window=(32,), padding="SAME"),
}

SUITES = {
    "mge": MGE,
    "depthwise": DEPTHWISE,
    "windows": WINDOWS,
    "neighbours": NEIGHBOURS,
    "blocks": BLOCKS,
    "grouped": GROUPED,
    "group-widths": GROUP_WIDTHS,
}
WORKLOADS = {name: workload for suite in SUITES.values() for name, workload in suite.items()}
