"""Fits the costs by which kernels are chosen, for the device at hand, or judges them.

A fit times the kernels of random layers, and writes its rates into the package. `--judge` times
every offer on other layers, and reports the regret: the chosen offer's time over the best one's.
"""

import argparse
import collections
import json
import os
import pathlib
import pickle
import statistics
from collections.abc import Iterator

import jax
import numpy as np

from benchmarks.offers import Draw, Sample, time_offers
from benchmarks.rates import Rates, Times, fit_costs
from benchmarks.sweep import describe
from jax_rrconv._src.backends import native
from jax_rrconv._src.lowering.plan import Offer, plan

# On a CPU, XLA falls back on plain loops for sizes that no count foretells, and then takes up to 50
# times as long. In cross-validation this margin avoids those calls, and leaves the mean regret.
_CAUTION = {"cpu": 1.25, "cuda": 1.0}


def _timed_offers(sample: Sample, device: native.Device, fitting: bool) -> list[Offer]:
    """The cheapest first. A fit has no use for rewrites, whose prices take time to find."""
    with jax.enable_x64(sample.workload.dtype == "float64"):
        call = sample.call(device)
        offers = (call.kind.offers(call) if fitting else plan(call)).offers
    return [o for o in offers if o.name in sample.times and (o.work or not fitting)]


def fit(samples: list[Sample], device: native.Device) -> dict[str, Rates]:
    """It starts from the rates of the nearest architecture."""
    architecture, processors = device.scale
    files = native.COSTS.glob(f"{device.platform}-*.json")
    nearest = min(files, key=lambda file: abs(int(file.stem.partition("-")[2]) - architecture))

    def times(sample: Sample) -> Times:
        offers = _timed_offers(sample, device, fitting=True)
        caution = lambda offer: 1 if offer.family else _CAUTION[device.platform]
        return [(o.work, sample.times[o.name] * caution(o)) for o in offers if o.work]

    calls = list(filter(None, map(times, samples)))
    costs = fit_costs(calls, processors, json.loads(nearest.read_text()))
    # The fastest of the larger calls wait for memory alone, as XLA's elementwise passes do.
    moved, taken = np.array([(w.counts["bytes"], t) for offers in calls for w, t in offers]).T
    is_large = moved > np.median(moved)
    byte_time = np.quantile(taken[is_large] / moved[is_large], 0.05) * processors
    passes = {"start": costs["xla:taps gather"]["start"], "bytes": float(f"{byte_time:.3g}")}
    return costs | {"xla:passes": passes}


def _losses(samples: list[Sample], offers: list[list[Offer]]) -> Iterator[str]:
    """What it would cost to lack a family, on the calls that it wins."""
    losses = collections.defaultdict(list)
    for sample, timed in zip(samples, offers, strict=True):
        best, *others = sorted(timed, key=lambda offer: sample.times[offer.name])
        if best.family and others:
            losses[best.family].append(sample.times[others[0].name] / sample.times[best.name])
    yield "| family | calls won | time without it: geometric mean | most |\n|---|---|---|---|"
    for family, ratios in sorted(losses.items()):
        mean = statistics.geometric_mean(ratios)
        yield f"| {family} | {len(ratios)} | {mean:.2f} | {max(ratios):.2f} |"


def judge(samples: list[Sample], device: native.Device, worst: int) -> Iterator[str]:
    samples = [sample for sample in samples if len(sample.times) > 1]
    offers = [_timed_offers(sample, device, fitting=False) for sample in samples]
    regrets = np.array(
        [s.times[o[0].name] / min(s.times.values()) for s, o in zip(samples, offers, strict=True)]
    )
    yield (
        f"Regret on {len(regrets)} calls: geometric mean {np.exp(np.log(regrets).mean()):.3f}, "
        f"{np.quantile(regrets, 0.99):.2f} at the 99th percentile and {regrets.max():.2f} at most. "
        f"{(regrets > 1.3).sum()} are over 1.3.\n"
    )
    yield from _losses(samples, offers)
    yield "\n| regret | call | estimated and measured microseconds |\n|---|---|---|"
    for i in np.argsort(-regrets)[:worst]:
        sample = samples[i]
        times = (f"{o.name} {o.microseconds:.0f}, {sample.times[o.name]:.0f}" for o in offers[i])
        call = f"{sample.primitive} of {describe(sample.workload)}"
        yield f"| {regrets[i]:.2f} | {call} | {'; '.join(times)} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fit", description=__doc__)
    parser.add_argument("--judge", action="store_true")
    parser.add_argument("--seed", type=int, help="by default 0 for a fit and 1 to judge")
    parser.add_argument("--seconds", type=float, default=300, help="to spend on compiling")
    parser.add_argument(
        "--workers", type=int, default=os.cpu_count(), help="which share the memory"
    )
    parser.add_argument("--values", type=int, help="the most in a layer's input or result")
    parser.add_argument("--worst", type=int, default=10, help="how many calls to list")
    parser.add_argument("--gpu", help="with --load, a model that is not at hand")
    parser.add_argument("--save", type=pathlib.Path, help="also writes the times here")
    parser.add_argument("--load", type=pathlib.Path, nargs="+", help="times that were saved")
    args = parser.parse_args()

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share the GPU
    platform = "cuda" if args.gpu or jax.default_backend() == "gpu" else "cpu"
    device = native.find_device(platform, args.gpu)
    if args.load:
        samples = [sample for file in args.load for sample in pickle.loads(file.read_bytes())]
    else:
        seed = int(args.judge) if args.seed is None else args.seed
        values = args.values or {"cuda": 2**25 if args.judge else 2**26, "cpu": 2**22}[platform]
        samples = time_offers(Draw(platform, seed, args.seconds, values, args.judge), args.workers)
    if args.save:
        args.save.write_bytes(pickle.dumps(samples))
    if args.judge:
        print(*judge(samples, device, args.worst), sep="\n")
        return
    lines = (f"{json.dumps(k)}: {json.dumps(rates)}" for k, rates in fit(samples, device).items())
    file = native.COSTS / f"{platform}-{device.scale[0]}.json"
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"Wrote {file}, from {sum(len(sample.times) for sample in samples)} times.")


if __name__ == "__main__":
    main()
