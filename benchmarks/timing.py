"""How long a compiled function keeps the device busy."""

import dataclasses
import pathlib
import tempfile
import time
from collections.abc import Callable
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


def _gpu_busy(run: Callable[[], Any], repeats: int) -> list[float]:
    """For each of ``repeats`` queued calls, how long any of its kernels or copies ran."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(repeats):
                result = run()
            jax.block_until_ready(result)
        (trace,) = pathlib.Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(trace))
        spans = sorted(
            (event.start_ns, event.end_ns)
            for plane in profile.planes
            if plane.name.startswith("/device:GPU")
            for line in plane.lines
            if line.name.startswith("Stream")
            for event in line.events
        )
    if not spans or len(spans) % repeats:
        raise RuntimeError(f"the profiler saw {len(spans)} device events in {repeats} equal calls")
    starts, ends = np.array(spans).T
    covered = np.maximum.accumulate(ends)
    busy = covered - np.maximum(starts, np.concatenate([starts[:1], covered[:-1]]))
    return list(busy.reshape(repeats, -1).sum(1) / 1e3)


def measure(run: Callable[[], Any], wall_clock: bool = False) -> Timing:
    """On a GPU, the time is the profiler's unless ``wall_clock``."""
    _wall_clock(run)
    once = _wall_clock(run)
    if jax.default_backend() == "gpu" and not wall_clock:
        samples = _gpu_busy(run, int(np.clip(5e4 / once, 3, 20)))
    else:
        repeats = int(np.clip(2e5 / once, 3, 200))  # the host's clock is noisier
        samples = [_wall_clock(run) for _ in range(repeats)]
    median = float(np.median(samples))
    return Timing(median, float(np.ptp(samples)) / median)
