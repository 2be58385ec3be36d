"""Times random calls, shaped like those of real models and images, to find where we are slow.

Each is timed beside the fastest plain JAX that gives its answer, and set beside the limit: the time
that its bytes or its multiply-adds take at the device's full rate.
"""

import argparse
import dataclasses
import json
import pathlib
import statistics
from collections.abc import Callable
from functools import partial

import jax
import numpy as np

import jax_rrconv as rr
from benchmarks.contenders import CONTENDERS
from benchmarks.limit import H100, Rates, limit
from benchmarks.runner import Row, channels_first, make_operands, speedups, time_all, training_step
from benchmarks.scenes import SCENES, draw
from benchmarks.workloads import Workload

MODES = ("forward", "training step")
# A call is a loss if plain JAX beats it by more than noise, and a cliff this far from its limit.
_LOSS, _CLIFF = 1.05, 4


def _contenders(workload: Workload) -> list[str]:
    of_statistics = "per-label", "one-hot", "segment-sum"
    names = of_statistics if workload.statistic else ("shifted", "patches", "lax")
    rivals = [name for name in names if CONTENDERS[name].same_answer(workload)]
    return ["ours", *rivals]


def describe(w: Workload) -> str:
    fields = dataclasses.fields(w)[3:]
    options = [f"{f.name}={getattr(w, f.name)}" for f in fields if getattr(w, f.name) != f.default]
    return ", ".join([f"{w.dtype} {w.shape}", f"window {w.window}", *options])


def kernels_of(workload: Workload) -> str:
    """What a training step runs, in order and each once."""
    operands = jax.eval_shape(partial(make_operands, workload))
    if workload.channels_first:
        operands = jax.eval_shape(channels_first, *operands)
    forward = partial(CONTENDERS["ours"].on(workload).forward, workload)
    choices = rr.explain(partial(training_step, forward), *operands)
    return " ".join(dict.fromkeys(choice.kernel for choice in choices))


@dataclasses.dataclass(frozen=True)
class Result:
    """Each list has a figure for each of the `MODES`."""

    scene: str
    call: str
    kernels: str
    microseconds: list[float]
    speedups: list[float]
    over_limit: list[float]

    @classmethod
    def of(cls, scene: str, w: Workload, row: Row, rates: Rates) -> "Result":
        times = [timing.microseconds for timing in row["ours"]]
        over_limit = [time / least for time, least in zip(times, limit(w, rates), strict=True)]
        return cls(scene, describe(w), kernels_of(w), times, speedups(w, row, "ours"), over_limit)

    def __str__(self) -> str:
        pairs = {".0f": self.microseconds, ".2f": self.speedups, ".1f": self.over_limit}
        figures = [" / ".join(format(x, style) for x in pair) for style, pair in pairs.items()]
        return f"| {' | '.join([self.scene, self.call, self.kernels, *figures])} |"


def _print_distribution(results: list[Result]) -> None:
    print(f"| {len(results)} calls | least | 10% | median | 90% | most | geometric mean |")
    print(f"|{'---|' * 7}")
    speedup, over_limit = np.array([[r.speedups, r.over_limit] for r in results]).transpose(1, 2, 0)
    for title, figures in {"speed-up": speedup, "time over the limit": over_limit}.items():
        for mode, values in zip(MODES, figures, strict=True):
            cells = [*np.quantile(values, [0, 0.1, 0.5, 0.9, 1]), statistics.geometric_mean(values)]
            print(f"| {title}, {mode} | {' | '.join(f'{cell:.2f}' for cell in cells)} |")
    losses, cliffs = (speedup * _LOSS < 1).sum(1), (over_limit > _CLIFF).sum(1)
    print(f"\nOver {_LOSS - 1:.0%} slower than plain JAX: {losses[0]} / {losses[1]} calls.")
    print(f"Over {_CLIFF} times the limit: {cliffs[0]} / {cliffs[1]} calls.")


def report(results: list[Result], worst: int) -> None:
    _print_distribution(results)
    header = "| scene | call | kernels | microseconds | speed-up | over the limit |"
    orders: dict[str, Callable[[Result], float]] = {
        "Worst against plain JAX": lambda r: min(r.speedups),
        "Furthest from the limit": lambda r: -max(r.over_limit),
    }
    for title, key in orders.items():
        print(f"\n{title}:\n\n{header}\n|{'---|' * 6}")
        print(*sorted(results, key=key)[:worst], sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=list(SCENES))
    parser.add_argument("--count", type=int, default=4, help="calls of each scene")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--elements", type=int, default=2**25, help="the largest batch of x")
    parser.add_argument("--worst", type=int, default=8, help="how many calls to list")
    parser.add_argument(
        "--rates", type=float, nargs=4, default=H100, metavar=Rates._fields,
        help="the device's bytes and multiply-adds, in 10^12 a second; the default is an H100's",
    )  # fmt: skip
    parser.add_argument("--json", type=pathlib.Path, help="also writes every result here")
    args = parser.parse_args()

    scenes = {f"{scene}-{i}": (scene, i) for scene in args.scenes for i in range(args.count)}
    workloads = {name: draw(args.seed, *scene, args.elements) for name, scene in scenes.items()}
    results = []
    for name, row in time_all(workloads, _contenders):
        if not speedups(workloads[name], row, "ours"):  # no rival was right
            continue
        results.append(Result.of(scenes[name][0], workloads[name], row, Rates(*args.rates)))
        if args.json:
            args.json.write_text(json.dumps(results, default=dataclasses.asdict, indent=1))
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}; forward / training step\n")
    report(results, args.worst)


if __name__ == "__main__":
    main()
