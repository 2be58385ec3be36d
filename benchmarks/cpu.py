"""The problems that are timed on a CPU: float32, at batch sizes that suit a few cores."""

from benchmarks.workloads import (
    DEPTHWISE,
    FLOAT64,
    GROUPED,
    MIXERS,
    NETWORKS,
    NORMALIZED,
    STATISTICS,
    Workload,
    mge,
)


def _small(workload: Workload, batch: int = 2) -> Workload:
    return workload.but(shape=(batch, *workload.shape[1:]), dtype="float32")


ROWS = {f"cpu-mge-k{k}": _small(mge(k, "float32")) for k in (3, 7, 13, 31)} | {
    "cpu-packed": _small(DEPTHWISE["packed"]).but(shape=(1, 2048, 1024)),
    "cpu-resnext-4": _small(GROUPED["resnext-4"]),
}

_CONVNEXT, _DENSE = _small(DEPTHWISE["convnext"]), _small(GROUPED["dense-region"], 1)
NEIGHBOURS = {
    "cpu-convnext": _CONVNEXT,
    "cpu-convnext-no-labels": _CONVNEXT.but(labels=None),
    "cpu-k3-no-labels": ROWS["cpu-mge-k3"].but(labels=None),
    "cpu-k7-bfloat16": ROWS["cpu-mge-k7"].but(dtype="bfloat16"),
    "cpu-mobilenet-s2": _small(DEPTHWISE["mobilenet-s2"], 1),
    "cpu-dense-region": _DENSE,
    "cpu-masked": _small(GROUPED["masked"]).but(shape=(1, 128, 128, 64)),
}

# Where XLA is close: run with `--with native xla`.
CROSSOVER = {
    f"cpu-width-{width}": _DENSE.but(shape=(1, 28, 28, 256), labels=None, groups=256 // width)
    for width in (128, 256)
} | {
    "cpu-dense-64": _DENSE.but(shape=(4, 56, 56, 64), labels=None),
    "cpu-dense-1x1": _DENSE.but(shape=(4, 28, 28, 256), window=(1, 1), labels=None),
    "cpu-stem": _DENSE.but(shape=(1, 112, 112, 3), labels=None, out_channels=64),
    "cpu-channels-8-k3": _DENSE.but(shape=(1, 128, 128, 8), groups=None),
    "cpu-channels-16-k3": _DENSE.but(shape=(1, 128, 128, 16), groups=None),
}

# Nearly the same number of values in each, so that times compare the cost of a value.
FEW_CHANNELS = {
    f"cpu-k{k}-channels-{channels}": DEPTHWISE["photo"].but(
        shape=(1, side, side, channels), window=(k, k)
    )
    for k in (3, 13)
    for channels, side in ((1, 1024), (2, 724), (3, 591), (4, 512), (32, 181))
}

# First layers, last layers and filter banks.
_EDGE = Workload((1, 128, 128, 64), (3, 3), "float32", "cells", 8, groups=1)
UNEVEN = {
    "cpu-64-to-1": _EDGE.but(out_channels=1),
    "cpu-64-to-3": _EDGE.but(out_channels=3),
    "cpu-3-to-64": _EDGE.but(shape=(1, 128, 128, 3), out_channels=64),
    "cpu-1-to-2": _EDGE.but(shape=(1, 512, 512, 1), out_channels=2),
    "cpu-1-to-12": _EDGE.but(shape=(1, 256, 256, 1), window=(11, 11), out_channels=12),
}

SHORT_MIXERS = {
    f"cpu-{name}": workload.but(shape=(1, 512, workload.shape[-1]), dtype="float32")
    for name, workload in MIXERS.items()
    if workload.mixer
}

# Other kinds of call, small enough to check the benchmark itself.
COMPOSED = {
    "cpu-thumbnail-weight": NORMALIZED["rgb-7-weight"].but(shape=(1, 64, 64, 3)),
    "cpu-partial": NORMALIZED["partial-mid"].but(shape=(1, 64, 64, 32), dtype="float32"),
    "cpu-lfm2": SHORT_MIXERS["cpu-lfm2"],
    "cpu-ocean-f64": FLOAT64["ocean-f64"].but(shape=(1, 512, 512, 1)),
}

_RGB, _GROUPS = FEW_CHANNELS["cpu-k3-channels-3"].but(window=(7, 7)), _DENSE.but(groups=32)
NORMALIZING = {
    f"cpu-{name}-{normalize or 'plain'}": workload.but(normalize=normalize)
    for name, workload in {"rgb-7": _RGB, "convnext": _CONVNEXT, "groups-of-4": _GROUPS}.items()
    for normalize in (None, "count", "weight")
} | {"cpu-pool-region": _small(NETWORKS["pool-region"])}

_STATISTICS = {
    "group-norm": (1, 128, 128, 320),
    "group-norm-vae": (1, 192, 192, 128),
    "time-norm": (1, 12000, 512),
    "squeeze": (2, 160, 160, 144),
    "superpixel-mean": (1, 256, 256, 64),
}

SUITES = {
    "cpu-statistics": {
        f"cpu-{name}": _small(STATISTICS[name]).but(shape=shape)
        for name, shape in _STATISTICS.items()
    },
    "cpu-normalize-and-pool": NORMALIZING,
    "cpu-composed": COMPOSED,
    "cpu": ROWS,
    "cpu-neighbours": NEIGHBOURS,
    "cpu-few-channels": FEW_CHANNELS,
    "cpu-mixers": SHORT_MIXERS,
    "cpu-uneven": UNEVEN,
    "cpu-crossover": CROSSOVER,
}
