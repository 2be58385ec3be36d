"""Seeded random calls, shaped like those of real models and images."""

import math
import random
from collections.abc import Callable

from benchmarks.workloads import Mixer, Workload, packed_layer

# A scene draws a call on a single example.
Scene = Callable[[random.Random], Workload]

_TYPES = ("bfloat16", "float32")


def _photograph(rng: random.Random) -> Workload:
    size = rng.choice([(256, 256), (480, 640), (375, 500), (1080, 1920)])
    window = (rng.choice([3, 3, 5, 7, 11, 15]),) * 2
    shape = (1, *size, rng.choice([1, 1, 2, 3, 3, 4, 8]))
    stride = rng.choice([1, 1, 1, 2])
    return Workload(shape, window, "float32", "cells", rng.choice([8, 200]), stride=stride)


def _volume(rng: random.Random) -> Workload:
    shape = (1, *[rng.choice([48, 96, 128])] * 3, rng.choice([1, 1, 4, 16]))
    return Workload(shape, (rng.choice([3, 5]),) * 3, "float32", "cells", 16)


def _signal(rng: random.Random) -> Workload:
    shape = (1, rng.choice([16000, 441000]), rng.choice([1, 2, 12, 64]))
    window, dilation = rng.choice([(3, 1), (3, 8), (9, 1), (31, 1)])
    return Workload(shape, (window,), "float32", "packed", 4000, dilation=dilation)


def _language_model(rng: random.Random) -> Workload:
    shape = (1, rng.choice([128, 2048, 8192]), rng.choice([768, 2048, 5120, 8192]))
    options = {"padding": "CAUSAL", "activation": rng.choice([None, "silu"])}
    return Workload(shape, (rng.choice([2, 3, 4]),), "bfloat16", "packed", 500).but(**options)


def _long_window(rng: random.Random) -> Workload:
    shape = (1, rng.choice([400, 1500, 8192]), rng.choice([256, 512, 1024]))
    window, padding = rng.choice([(15, "SAME"), (31, "SAME"), (64, "CAUSAL"), (128, "CAUSAL")])
    return Workload(shape, (window,), "bfloat16", "packed", 500, padding=padding)


def _vision_model(rng: random.Random) -> Workload:
    size, channels = rng.choice([(112, 32), (56, 96), (28, 192), (14, 384), (7, 768)])
    groups = rng.choice([None, None, None, channels // 8, 1])
    window = rng.choice([3, 5, 7, 13]) if groups is None else 3
    dtype = rng.choice(_TYPES)
    options = {"stride": rng.choice([1, 1, 2]), "activation": rng.choice([None, "relu", "gelu"])}
    shape = (1, size, size, channels)
    return Workload(shape, (window, window), dtype, "cells", 8, groups).but(**options)


def _smoothing(rng: random.Random) -> Workload:
    return rng.choice([_photograph, _volume])(rng).but(normalize=rng.choice(["weight", "count"]))


def _mixer(rng: random.Random) -> Workload:
    workload = _language_model(rng)
    width = workload.shape[-1]
    parts, mixer = rng.choice(
        [
            (2, Mixer(width, width)),
            (3, Mixer(width, 2 * width, 0, width)),
            (1, Mixer(width, skip=0)),
        ]
    )
    return workload.but(shape=(*workload.shape[:-1], parts * width), mixer=mixer)


def _newer_mixer(rng: random.Random) -> Workload:
    """That of a DeltaNet, or one with dilation or with taps for each token."""
    workload, head = _language_model(rng), rng.choice([64, 128, 256])
    width, dilation = workload.shape[-1], rng.choice([1, 1, 1, 2, 4])
    split = (width, width, width * rng.choice([1, 2]))
    mixer = rng.choice(
        [
            Mixer(width, l2_norm=head),
            Mixer(sum(split), split=split, l2_norm=(head, head, None)),
            Mixer(width, skip=0, token_head=head // 2),
        ]
    )
    return workload.but(shape=(*workload.shape[:-1], mixer.width), dilation=dilation, mixer=mixer)


def _audio_model(rng: random.Random) -> Workload:
    """A layer of a vocoder, a temporal convolutional network or a speech encoder."""
    length, channels = rng.choice([(16000, 32), (16000, 64), (3000, 128), (3000, 256), (750, 512)])
    window, stride, dilation = rng.choice([(3, 1, 1), (3, 2, 1), (2, 1, 64), (3, 1, 9), (7, 1, 3)])
    options = {"stride": stride, "dilation": dilation, "activation": rng.choice([None, "gelu"])}
    workload = Workload((1, length, channels), (window,), rng.choice(_TYPES), "packed", 400, 1)
    padding = "CAUSAL" if window == 2 else "SAME"
    return workload.but(padding=padding, channels_first=rng.random() < 0.25, **options)


def _volume_model(rng: random.Random) -> Workload:
    """A layer of a U-Net for scans, or of a video model."""
    *size, channels = rng.choice(
        [(96, 96, 96, 16), (48, 48, 48, 32), (24, 24, 24, 128), (16, 56, 56, 48), (8, 14, 14, 256)]
    )
    groups, window = rng.choice(
        [(1, (3, 3, 3)), (1, (1, 3, 3)), (1, (3, 1, 1)), (None, (3, 3, 3)), (None, (5, 5, 5))]
    )
    options = {"stride": rng.choice([1, 1, 2]), "activation": rng.choice([None, "relu"])}
    workload = Workload((1, *size, channels), window, rng.choice(_TYPES), "cells", 16, groups)
    return workload.but(**options)


def _sparse_volume(rng: random.Random) -> Workload:
    """Occupied voxels, scattered or in clumps."""
    size, channels = rng.choice([(96, 16), (64, 32), (32, 64)])
    workload = Workload((1, size, size, size, channels), (3, 3, 3), rng.choice(_TYPES), groups=1)
    return workload.but(density=rng.choice([0.02, 0.1, 0.3]), patch=rng.choice([1, 4]))


def _last_layer(rng: random.Random) -> Workload:
    """From features to a depth map, a flow field, an image or a few classes."""
    size, channels = rng.choice([(256, 32), (256, 64), (128, 128), (64, 256)])
    window = (rng.choice([1, 3, 3, 7]),) * 2
    workload = Workload((1, size, size, channels), window, rng.choice(_TYPES), "cells", 8, 1)
    return workload.but(out_channels=rng.choice([1, 2, 3, 4, 19]))


def _residual(rng: random.Random) -> Workload:
    return _vision_model(rng).but(residual=True)


def _multiplier(rng: random.Random) -> Workload:
    """Several filters for each channel: a filter bank, or a widening depthwise layer."""
    size, channels = rng.choice([(256, 1), (256, 3), (112, 32), (56, 64), (28, 192)])
    window = (rng.choice([3, 3, 5, 7]),) * 2
    workload = Workload((1, size, size, channels), window, rng.choice(_TYPES), "cells", 8, channels)
    return workload.but(out_channels=channels * rng.choice([2, 4, 8]), stride=rng.choice([1, 2]))


def _statistic(rng: random.Random) -> Workload:
    """A norm or a mean in a packed network, or over superpixels."""
    *size, channels = rng.choice(
        [(256, 256, 3), (256, 256, 64), (96, 96, 320), (48, 48, 768), (18, 18, 2048), (16000, 512)]
    )
    maps = [("canvas", 4), ("canvas", 25), ("cells", 32), ("cells", 400), ("noise", 8)]
    workload = Workload(
        (1, *size, channels), (1,) * len(size), rng.choice(_TYPES), *rng.choice(maps)
    )
    groups = rng.choice([1, math.gcd(channels, 32), channels])
    options = {"activation": rng.choice([None, "relu", "silu"]), "residual": rng.random() < 0.25}
    norm = workload.but(statistic="norm", groups=groups, **options)
    return rng.choice([norm, norm, workload.but(statistic="mean")])


def _packed_pictures(rng: random.Random) -> Workload:
    """A layer of a ResNet, a ConvNeXt or a ViT, on a canvas."""
    size, channels = rng.choice([(160, 64), (144, 96), (80, 128), (40, 256), (36, 384), (20, 512)])
    window, stride, widening = rng.choice([(1, 1, 4), (1, 2, 2), (2, 2, 2), (3, 1, 1), (3, 2, 1)])
    inner = (1, size, size, channels), widening * channels, window, stride
    first = (1, 672, 672, 3), *rng.choice([(64, 7, 2), (96, 4, 4), (768, 14, 14), (384, 16, 16)])
    return packed_layer(*rng.choice([inner, inner, inner, first]))


def _packed_clips(rng: random.Random) -> Workload:
    """A layer of a speech encoder or a codec, on rows of clips."""
    channels, outs, window, stride = rng.choice(
        [(1, 512, 10, 5), (512, 512, 3, 2), (512, 512, 2, 2), (64, 64, 7, 1), (128, 256, 8, 4)]
    )
    layer = packed_layer((1, min(2**22 // channels, 160_000), channels), outs, window, stride)
    return layer.but(padding="VALID", activation=rng.choice([None, "gelu"]))


SCENES: dict[str, Scene] = {
    "photograph": _photograph,
    "volume": _volume,
    "signal": _signal,
    "language-model": _language_model,
    "long-window": _long_window,
    "vision-model": _vision_model,
    "smoothing": _smoothing,
    "mixer": _mixer,
    "newer-mixer": _newer_mixer,
    "audio-model": _audio_model,
    "volume-model": _volume_model,
    "sparse-volume": _sparse_volume,
    "last-layer": _last_layer,
    "residual": _residual,
    "multiplier": _multiplier,
    "statistic": _statistic,
    "packed-pictures": _packed_pictures,
    "packed-clips": _packed_clips,
}


def draw(seed: int, scene: str, index: int, most_elements: int) -> Workload:
    """One convolution in four has no labels, and one image or volume in four is channels-first.

    The batch fills `x` to a random size, if one example fits.
    """
    rng = random.Random(f"{seed} {scene} {index}")
    workload = SCENES[scene](rng)
    batch = max(int(most_elements / 30 ** rng.random()) // math.prod(workload.shape), 1)
    workload = workload.but(shape=(batch, *workload.shape[1:]))
    has_labels = rng.random() < 0.75 or workload.statistic
    workload = workload if has_labels else workload.but(labels=None, label_count=0)
    is_transposed = len(workload.window) > 1 and rng.random() < 0.25
    return workload.but(channels_first=True) if is_transposed else workload
