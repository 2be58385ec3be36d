"""How long a compiled function keeps the device busy."""

import collections
import dataclasses
import pathlib
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Timing:
    microseconds: float  # the median
    spread: float  # (slowest - fastest) / median


def _wall_clock(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return (time.perf_counter() - start) * 1e6


def _device_events(queue: Callable[[], Any]) -> list[Any]:
    """The kernels and copies that a function queues, in the order in which they start."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(queue())
        (trace,) = pathlib.Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(trace)).planes
    lines = [line for p in planes if p.name.startswith("/device:GPU") for line in p.lines]
    events = [event for line in lines if line.name.startswith("Stream") for event in line.events]
    # XLA uploads the parameters of a CUDA graph in some calls only.
    events = [event for event in events if event.name != "MemcpyH2D"]
    return sorted(events, key=lambda event: event.start_ns)


def _busy(events: list[Any], repeats: int) -> list[float]:
    """For each of ``repeats`` equal calls, how long any of its kernels or copies ran."""
    if not events or len(events) % repeats:
        raise RuntimeError(f"the profiler saw {len(events)} device events in {repeats} equal calls")
    starts, ends = np.array([(event.start_ns, event.end_ns) for event in events]).T
    covered = np.maximum.accumulate(ends)
    busy = covered - np.maximum(starts, np.concatenate([starts[:1], covered[:-1]]))
    return list(busy.reshape(repeats, -1).sum(1) / 1e3)


def _repeat(run: Callable[[], Any], repeats: int) -> Any:
    for _ in range(repeats):
        result = run()
    return result


def measure_each(
    runs: Iterable[tuple[str, Callable[[], Any]]], repeats: int = 3
) -> dict[str, float]:
    """The shortest of a few calls, for thousands of jitted functions with different names."""
    if jax.default_backend() != "gpu":
        # The first calls wait for fresh pages and sleeping threads.
        more = lambda run: range(int(np.clip(2e4 / _wall_clock(run), repeats, 20)))
        return {name: min(_wall_clock(run) for _ in more(run)) for name, run in runs}

    def queue() -> None:
        for _, run in runs:
            jax.block_until_ready(_repeat(run, repeats))

    programs = collections.defaultdict(list)
    for event in _device_events(queue):
        programs[dict(event.stats).get("hlo_module", "").removeprefix("jit_")].append(event)
    whole = {name: e for name, e in programs.items() if len(e) % repeats == 0}
    return {name: min(_busy(events, repeats)) for name, events in whole.items()}


def measure(run: Callable[[], Any], wall_clock: bool = False) -> Timing:
    """On a GPU, the time is the profiler's unless ``wall_clock``."""
    _wall_clock(run)
    once = _wall_clock(run)
    if jax.default_backend() == "gpu" and not wall_clock:
        repeats = int(np.clip(5e4 / once, 3, 20))
        samples = _busy(_device_events(partial(_repeat, run, repeats)), repeats)
    else:
        repeats = int(np.clip(2e5 / once, 3, 200))  # the host's clock is noisier
        samples = [_wall_clock(run) for _ in range(repeats)]
    median = float(np.median(samples))
    return Timing(median, float(np.ptp(samples)) / median)
