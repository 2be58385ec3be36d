"""Seeded random calls of every kind and size, on which costs are fitted and judged.

Most stray much further from real models than the sweep's, since every kernel needs calls on which
it loses as well as calls on which it wins.
"""

import math
import random

from benchmarks.scenes import SCENES
from benchmarks.workloads import WORKLOADS, Mixer, Workload

_FEWEST_VALUES = 2**13


def _between(rng: random.Random, least: float, most: float) -> int:
    """Each doubling is as likely as the next."""
    return round(least * (most / least) ** rng.random())


def _grid(rng: random.Random, rank: int) -> list[int]:
    side = _between(rng, *{1: (64, 200_000), 2: (7, 1100), 3: (8, 160)}[rank])
    multiple = rng.choice([1, 4, 8, 16]) if side > 24 else 1
    sides = [side * rng.choice([1, 1, 1, 0.75, 1.3]) for _ in range(rank)]
    return [max(round(n / multiple), 1) * multiple for n in sides]


def _channels(rng: random.Random) -> int:
    if rng.random() < 0.3:
        return rng.choice([1, 1, 1, 2, 3, 3, 4, 5, 6, 8, 12, 16])
    multiple = rng.choice([2, 8, 8, 32, 32])
    return multiple * max(_between(rng, 16, 1024) // multiple, 1)


def _depthwise(rng: random.Random) -> Workload:
    rank = rng.choice([1, 1, 2, 2, 2, 2, 2, 3])
    sides = {
        1: [2, 3, 4, 5, 7, 9, 15, 17, 24, 31, 48, 64, 128, 200],
        2: [3, 3, 3, 3, 4, 5, 5, 5, 7, 7, 7, 9, 11, 13, 15, 21, 31],
        3: [3, 3, 3, 5],
    }[rank]
    w = Workload((1, *_grid(rng, rank), _channels(rng)), (rng.choice(sides),) * rank, "")
    change = rng.choice([{}] * 8 + [{"stride": 2}] * 2 + [{"dilation": rng.choice([2, 4, 16])}])
    return w.but(**change)


def _depthwise_of_network(rng: random.Random) -> Workload:
    """Many channels in whole vectors, where the most families compete."""
    channels = 8 * _between(rng, 2, 128)
    side, length = _between(rng, 6, 128), _between(rng, 100, 10_000)
    grid, taps = rng.choice(
        [((side, side), rng.choice([3, 5, 7, 7, _between(rng, 4, 16) * 2 - 1]))] * 5
        + [((side,) * 3, 3), ((length,), _between(rng, 2, 256)), ((length,), _between(rng, 2, 32))]
    )
    return Workload((1, *grid, channels), (taps,) * len(grid), "", stride=rng.choice([1] * 7 + [2]))


def _filter(rng: random.Random) -> Workload:
    """A picture or a volume with a few channels."""
    rank, channels = rng.choice([2, 2, 2, 3]), rng.choice([1, 1, 1, 2, 2, 3, 3, 4, 8])
    side = _between(rng, 48, 2048) if rank == 2 else _between(rng, 24, 256)
    taps = rng.choice([3, 3, 5, 7, 9, 15] if rank == 2 else [3, 5])
    return Workload(
        (1, *[side - side % rng.choice([1, 16, 16])] * rank, channels), (taps,) * rank, ""
    )


def _grouped(rng: random.Random) -> Workload:
    rank = rng.choice([1, 2, 2, 2, 2, 3])
    ins, outs, groups = rng.choice(
        [
            (_channels(rng), _channels(rng), 1),
            (*[16 * _between(rng, 1, 32)] * 2, 1),
            (8 * _between(rng, 2, 32), 8 * _between(rng, 2, 32), 1),
            (*[rng.choice([2, 4, 8, 16, 24, 32, 48, 64])] * 2, _between(rng, 2, 32)),
            (rng.choice([1, 2, 3, 3, 4]), 8 * _between(rng, 1, 16), 1),
            (8 * _between(rng, 1, 32), rng.choice([1, 2, 3, 4]), 1),
            (1, rng.choice([2, 3, 4, 8]), _channels(rng)),
        ]
    )
    side = rng.choice([1, 2, 3, 3, 3, 3, 3, 5, 7] if rank < 3 else [1, 3, 3])
    w = Workload((1, *_grid(rng, rank), ins * groups), (side,) * rank, "", groups=groups)
    change = rng.choice([{}] * 7 + [{"stride": 2}] * 3 + [{"dilation": 2}])
    return w.but(out_channels=outs * groups, **change)


def _dense_of_network(rng: random.Random) -> Workload:
    """Where XLA's own convolution and matrix product compete."""
    side, multiple = _between(rng, 7, 128), rng.choice([16, 32, 64, 64])
    ins, outs = (multiple * _between(rng, 1, 1024 / multiple) for _ in range(2))
    w = Workload((1, side, side, ins), (3, 3), "", groups=1, stride=rng.choice([1, 1, 1, 2]))
    width = math.gcd(ins, rng.choice([4, 8, 32, 64, 128]))
    product = w.but(window=(1, 1), stride=1, out_channels=rng.choice([outs, 4 * outs]))
    return rng.choice([w, w, w, w.but(out_channels=outs), w.but(groups=ins // width), product])


def _inverted_residual(rng: random.Random) -> Workload:
    """A layer of a MobileNet or an EfficientNet: thin and wide channels on a large image."""
    side, thin = 2 * _between(rng, 4, 160), 8 * _between(rng, 2, 24)
    wide = thin * rng.choice([2, 4, 6])
    widening = Workload((1, side, side, thin), (1, 1), "", groups=1, out_channels=wide)
    narrowing = widening.but(shape=(1, side, side, wide), out_channels=thin)
    depthwise = Workload(narrowing.shape, (rng.choice([3, 5]),) * 2, "")
    return rng.choice([widening, narrowing, depthwise, depthwise.but(stride=2)])


def _first_layer(rng: random.Random) -> Workload:
    side, (taps, stride) = (
        8 * _between(rng, 4, 80),
        rng.choice([(3, 1), (3, 1), (3, 2), (5, 1), (7, 2), (4, 4)]),
    )
    w = Workload((1, side, side, rng.choice([1, 3, 3, 4])), (taps, taps), "", groups=1)
    return w.but(stride=stride, out_channels=16 * _between(rng, 1, 8))


def _large_window(rng: random.Random) -> Workload:
    side, taps = _between(rng, 14, 80), 2 * _between(rng, 3, 16) - 1
    return Workload((1, side, side, 16 * _between(rng, 2, 48)), (taps, taps), "")


# How often each kind of layer is drawn.
_KINDS = {
    _depthwise: 3,
    _depthwise_of_network: 5,
    _large_window: 2,
    _filter: 4,
    _grouped: 6,
    _dense_of_network: 4,
    _inverted_residual: 4,
    _first_layer: 2,
}


def _with_labels(rng: random.Random, w: Workload) -> Workload:
    if rng.random() < 0.35:
        return w
    if rng.random() < 0.35:
        return w.but(labels="canvas", label_count=rng.choice([4, 8, 25]))
    if len(w.window) == 1:
        return w.but(labels="packed", label_count=_between(rng, 100, 4000))
    if rng.random() < 0.3 and w.shape[1] <= 64:
        return w.but(labels="noise", label_count=3)
    return w.but(labels="cells", label_count=_between(rng, 4, 64))


def _any_layer(rng: random.Random) -> Workload:
    w = rng.choices(list(_KINDS), list(_KINDS.values()))[0](rng)
    activation = rng.choice([None] * 5 + ["relu", "relu", "silu", "gelu"])
    usual = "bfloat16" if w.channels > 8 or w.groups else "float32"
    w = w.but(dtype=rng.choice([usual, usual, "bfloat16", "float32"]), activation=activation)
    labelled, is_even = _with_labels(rng, w), w.stride == w.dilation == 1
    # A mask's density is not known when a kernel is chosen, and a dense one costs the most.
    masked = w.but(density=rng.choice([0.4, 0.8, 0.9]), patch=rng.choice([1, 4, 8]))
    options = [
        labelled.but(normalize=rng.choice(["count", "weight"])),
        labelled.but(dtype="float64"),
        labelled.but(stride=2, dilation=1, resampling="transpose"),
        labelled.but(residual=True),
        masked if is_even else labelled,
        masked.but(partial=True),
    ]
    if len(w.window) == 2:
        narrow = max(w.channels // math.gcd(w.channels, rng.choice([1, 4, 8, 16, 32])), 1)
        quantized = w.but(dtype="int8", window=(3, 3), activation="relu")
        options += [quantized, quantized.but(groups=narrow, out_channels=None)]
        options += [w.but(pool=2, activation="relu")] * (2 if w.groups else 0)
    if w.groups is None and len(w.window) > 1:
        options += [labelled.but(window=w.window[:1] * len(w.window), stride=2, resampling="max")]
    if w.groups is None and len(w.window) == 1:
        mixer = Mixer(w.shape[-1], skip=rng.choice([None, 0]))
        causal = labelled.but(stride=1, dilation=1, padding="CAUSAL", mixer=mixer)
        options += [causal.but(window=(rng.choice([2, 3, 4]),))] * 4
    return rng.choice(options) if rng.random() < 0.4 else labelled


def _ordinary_layer(rng: random.Random) -> Workload:
    """Of the kind of some workload, but with other sizes. Close calls matter most among these."""
    w = rng.choice([w for w in WORKLOADS.values() if not (w.block or w.mixer or w.is_matmul)])
    _, *grid, channels = w.shape
    step = 2 if min(grid) < 24 else rng.choice([4, 8, 16])
    change = rng.choice([-1, 1]) * step * _between(rng, 1, max(min(grid) / 2 / step, 1))
    is_even = channels % 32 == 0 and all(
        n in (None, 1) or n % 2 == 0 for n in (w.groups, w.out_channels)
    )
    factor = rng.choice([1, 2, 0.5, 1.5]) if is_even else 1
    scaled = lambda count: count if count in (None, 1) else round(count * factor)
    wider = 2 * rng.randint(-1, 1) * (min(w.window) > 3) * max(min(w.window) // 8, 1)
    return w.but(
        shape=(1, *(size + change for size in grid), scaled(channels)),
        out_channels=scaled(w.out_channels),
        groups=scaled(w.groups),
        window=tuple(size + wider for size in w.window),
    )


def draw_layer(seed: int, index: int, most_values: int) -> Workload:
    """Most calls have between a thirtieth of ``most_values`` and all, in x or the result."""
    rng = random.Random(f"{seed} {index}")
    while True:
        scene = rng.choice(list(SCENES.values()))
        w = rng.choice([scene, _ordinary_layer, _any_layer, _any_layer])(rng)
        spread = w.stride ** len(w.window) if w.resampling == "transpose" else 1
        widest = max(w.shape[-1], w.kernel_shape[-1] * spread)
        values = math.prod(w.shape[1:-1]) * widest
        wanted = _between(rng, rng.choice([_FEWEST_VALUES, *[most_values / 30] * 2]), most_values)
        # A call should not take much longer than its bytes would, if they were as many as allowed.
        per_value = math.prod(w.kernel_shape[:-1]) / (16 if w.kernel_shape[-2] > 1 else 1)
        wanted = int(min(wanted, 400 * most_values / per_value))
        if values <= wanted and max(w.window) <= 2 * min(w.shape[1:-1]):
            return w.but(shape=(wanted // values, *w.shape[1:]), channels_first=False)
