"""Times random calls, shaped like those of real models and images, to find where we are slow.

Each is timed beside the fastest plain JAX that gives its answer, and beside the memory floor: the
time to move its operands and its result once, at the speed of a copy.
"""

import argparse
import dataclasses
import math
import random
from collections.abc import Callable
from functools import partial

import jax
import numpy as np

import jax_rrconv as rr
from benchmarks.contenders import CONTENDERS, ours
from benchmarks.runner import Row, channels_first, speedups, time_all
from benchmarks.workloads import Mixer, Workload

# A scene draws a call on a single example.
Scene = Callable[[random.Random], Workload]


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
    dtype = rng.choice(["bfloat16", "float32"])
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


SCENES: dict[str, Scene] = {
    "photograph": _photograph,
    "volume": _volume,
    "signal": _signal,
    "language-model": _language_model,
    "long-window": _long_window,
    "vision-model": _vision_model,
    "smoothing": _smoothing,
    "mixer": _mixer,
}


def draw(seed: int, scene: str, index: int, most_elements: int) -> Workload:
    """One call in four has no labels, and one image or volume in four is channels-first.

    The batch fills `x` to a random size, if one example fits.
    """
    rng = random.Random(f"{seed} {scene} {index}")
    workload = SCENES[scene](rng)
    batch = max(int(most_elements / 30 ** rng.random()) // math.prod(workload.shape), 1)
    workload = workload.but(shape=(batch, *workload.shape[1:]))
    workload = workload if rng.random() < 0.75 else workload.but(labels=None, label_count=0)
    return workload.but(channels_first=len(workload.window) > 1 and rng.random() < 0.25)


def _contenders(workload: Workload) -> list[str]:
    rivals = [name for name in ("shifted", "lax") if CONTENDERS[name].same_answer(workload)]
    return ["ours", *rivals, "copy"]


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    workload: Workload
    kernel: str
    microseconds: list[float]  # forward, and for a training step
    speedups: list[float]
    over_floor: float  # forward

    @classmethod
    def of(cls, name: str, workload: Workload, row: Row) -> "Result":
        inputs, forward = jax.eval_shape(workload.inputs), partial(ours, workload)
        nbytes = lambda arrays: sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(arrays))
        copies = nbytes([inputs, jax.eval_shape(forward, inputs)]) / (2 * nbytes(inputs.x))
        times = [timing.microseconds for timing in row["ours"]]
        over_floor = times[0] / (copies * row["copy"][0].microseconds)
        if workload.channels_first:
            inputs = jax.eval_shape(channels_first, inputs, inputs.x)[0]
        kernel = rr.explain(partial(CONTENDERS["ours"].on(workload).forward, workload), inputs)[
            0
        ].kernel
        return cls(name, workload, kernel, times, speedups(workload, row, "ours"), over_floor)

    def __str__(self) -> str:
        w = self.workload
        options = {
            field.name: getattr(w, field.name)
            for field in dataclasses.fields(w)[3:]
            if getattr(w, field.name) != field.default
        }
        call = f"{w.dtype} {w.shape}, window {w.window}, {options}"
        times = " / ".join(f"{time:.0f}" for time in self.microseconds)
        ratios = " / ".join(f"{speedup:.2f}" for speedup in self.speedups)
        return (
            f"| {self.name} | {call} | {self.kernel} | {times} | {ratios} | {self.over_floor:.1f} |"
        )


def report(results: list[Result], worst: int) -> None:
    columns = {
        "speed-up, forward": [r.speedups[0] for r in results],
        "speed-up, training step": [r.speedups[1] for r in results],
        "forward time over the floor": [r.over_floor for r in results],
    }
    print(f"| {len(results)} calls | least | 10% | median | 90% | most |\n|{'---|' * 6}")
    for title, values in columns.items():
        quantiles = np.quantile(values, [0, 0.1, 0.5, 0.9, 1])
        print(f"| {title} | {' | '.join(f'{q:.2f}' for q in quantiles)} |")
    header = "| name | call | kernel | microseconds | speed-up | over the floor |"
    orders: dict[str, Callable[[Result], float]] = {
        "Worst against plain JAX": lambda r: min(r.speedups),
        "Furthest from the floor": lambda r: -r.over_floor,
    }
    for title, key in orders.items():
        print(f"\n{title}:\n\n{header}\n|{'---|' * 6}")
        print(*sorted(results, key=key)[:worst], sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=list(SCENES))
    parser.add_argument("--count", type=int, default=8, help="calls of each scene")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--elements", type=int, default=2**25, help="the largest batch of x")
    parser.add_argument("--worst", type=int, default=8, help="how many calls to list")
    args = parser.parse_args()

    workloads = {
        f"{scene}-{index}": draw(args.seed, scene, index, args.elements)
        for scene in args.scenes
        for index in range(args.count)
    }
    rows = time_all(workloads, _contenders)
    results = [Result.of(name, workloads[name], row) for name, row in rows]
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}; forward / training step\n")
    report(results, args.worst)


if __name__ == "__main__":
    main()
