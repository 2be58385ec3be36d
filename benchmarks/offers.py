"""Times each way to run the calls of random layers.

Several processes compile side by side, and then take turns on the device.
"""

import concurrent.futures
import dataclasses
import itertools
import math
import multiprocessing
import random
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.contenders import ours
from benchmarks.random_layers import draw_layer
from benchmarks.runner import make_operands, modes
from benchmarks.timing import measure_each
from benchmarks.workloads import Workload
from jax_rrconv._src.backends import native
from jax_rrconv._src.core.operation import OPERATIONS
from jax_rrconv._src.core.spec import ForcedFamily, Op
from jax_rrconv._src.lowering.plan import Call, Offer, calls_in, plan, without_dead_code

# An offer whose estimate is this many times the best one's is timed only now and then, and never
# from this many microseconds on.
_HOPELESS, _NOW_AND_THEN, _LONGEST = 3.5, 0.03, {"cuda": 1e4, "cpu": 5e5}


class Sample(NamedTuple):
    """A call, in a form that can be pickled, and the microseconds that its offers took."""

    primitive: str
    op: Any
    arrays: dict[str, tuple[tuple[int, ...], str]]
    workload: Workload
    times: dict[str, float]

    def call(self, device: native.Device) -> Call:
        primitive = next(p for p in OPERATIONS if p.name == self.primitive)
        with jax.enable_x64():
            types = {role: jax.ShapeDtypeStruct(*array) for role, array in self.arrays.items()}
        return Call(primitive, self.op, types, device)


class Draw(NamedTuple):
    platform: str
    seed: int
    seconds: float  # for compiling
    most_values: int
    # Whether to time every offer for a program's calls, or the kernels of those and their parts.
    is_judging: bool


def _label_at(w: Workload, image: jax.Array, position: list[jax.Array], grid: Any) -> jax.Array:
    """Like the workload's labels or mask, on any grid, and quick to compile."""
    scramble = lambda n: (n.astype("uint32") * jnp.uint32(2654435761) >> 12).astype("int32")
    mix = lambda parts: scramble(sum(scramble(p + 7 * i) * (i + 3) for i, p in enumerate(parts)))
    if w.density is not None:
        return jnp.int32(mix([image, *(p // w.patch for p in position)]) % 1000 < 1000 * w.density)
    if w.labels == "noise":
        return mix([image, *position]) % w.label_count
    side = (math.prod(grid) / max(w.label_count, 1)) ** (1 / len(grid))
    if w.labels == "canvas":  # boxes, with a gap after each
        boxes = [jnp.divmod(p + 7 * image, max(side, 2)) for p in position]
        is_gap = sum(jnp.int32(rest >= 0.92 * side) for _, rest in boxes) > 0
        return jnp.where(is_gap, -1, mix([jnp.int32(box) for box, _ in boxes]))
    side = w.label_count if w.labels == "packed" else 1.2 * side
    slanted = (p + 0.4 * (position[i - 1] + 37 * image) * (-1) ** i for i, p in enumerate(position))
    return mix([jnp.int32(p // side) for p in slanted])


def _operand(w: Workload, role: str, array: Any, grid: tuple[int, ...]) -> jax.Array:
    """``grid`` is that of the input's labels."""
    if "scale" in role:
        return jnp.full(array.shape, 0.1, array.dtype)
    if "regions" not in role:
        values = (jnp.arange(array.size, dtype="int32") * 37 % 29).reshape(array.shape) / 7
        return (values - 2 * jnp.issubdtype(array.dtype, jnp.floating)).astype(array.dtype)
    indices, rank = jnp.indices(array.shape, "int32", sparse=True), len(w.window)
    axes = zip(indices[-rank:], grid, array.shape[-rank:], strict=True)
    position = [i * max(round(size / own), 1) for i, size, own in axes]
    labels = _label_at(w, sum(indices[:-rank], jnp.int32(0)), position, grid)
    if w.density is not None and not w.partial:
        labels = (1 - labels) * (role == "out_regions")
    labels = labels % w.label_count if w.statistic else labels
    return jnp.broadcast_to(labels, array.shape).astype(array.dtype)


def _operands(w: Workload, calls: list[Call]) -> dict[str, jax.Array]:
    """Those of all the calls, each once."""
    grid = lambda call: call.arrays["regions"].shape[-len(w.window) :]
    return {
        f"{role} {array}": _operand(w, role, array, grid(call) if "regions" in role else ())
        for call in calls
        for role, array in call.arrays.items()
    }


def _run(call: Call, offer: Offer, arrays: dict[str, jax.Array]) -> list[jax.Array]:
    if offer.family is not None:
        force = lambda old, name: dataclasses.replace(old, implementation=ForcedFamily(name))
        if isinstance(call.op, Op):  # see `FamilyName`
            spec = force(call.op.spec, offer.family + "?" * (call.device.platform == "cuda"))
            call = call._replace(op=dataclasses.replace(call.op, spec=spec))
        else:
            call = call._replace(op=force(call.op, offer.family))
    results = call.kind.run(call, offer, {role: arrays[role] for role in call.arrays})
    # As the public functions do. XLA's copy of a result is slow on a CPU if the last axis is short.
    return [jax.lax.collapse(result, max(result.ndim - 2, 0)) for result in results]


def _with_parts(call: Call) -> Iterator[Call]:
    yield call
    for offer in call.kind.offers(call).offers:
        for part in call.parts(offer.expand) if offer.expand else ():
            yield from _with_parts(part)


def calls_of(w: Workload, draw: Draw) -> list[Call]:
    operands, device = jax.eval_shape(partial(make_operands, w)), native.find_device(draw.platform)
    programs = (jax.make_jaxpr(partial(mode, partial(ours, w)))(*operands) for mode in modes(w))
    calls = [call for p in programs for call in calls_in(without_dead_code(p.jaxpr), device)]
    if not draw.is_judging:
        calls = [part for call in calls for part in _with_parts(call)]
    return list({str(call[:3]): call for call in calls}.values())


class _Program(NamedTuple):
    sample: Sample
    offer: str
    name: str  # by which the profiler knows it
    run: Callable[[dict[str, jax.Array]], Any]  # on the operands of its workload


def _compile(w: Workload, call: Call, draw: Draw, rng: random.Random) -> Iterator[_Program]:
    arrays = {role: (a.shape, a.dtype.name) for role, a in call.arrays.items()}
    sample, offers = Sample(call.primitive.name, call.op, arrays, w, {}), plan(call).offers
    for offer in offers if len(offers) > draw.is_judging else ():
        is_wanted = offer.microseconds < _HOPELESS * offers[0].microseconds
        is_wanted |= rng.random() < _NOW_AND_THEN
        if (
            is_wanted
            and (draw.is_judging or offer.work)
            and offer.microseconds < _LONGEST[draw.platform]
        ):
            run = partial(_run, call, offer)
            run.__name__ = name = f"offer{rng.getrandbits(60)}"  # type: ignore[attr-defined]
            compiled = jax.jit(run).lower(dict(call.arrays)).compile()
            yield _Program(sample, offer.name, name, partial(_on_operands, compiled, call))


def _on_operands(compiled: Any, call: Call, operands: dict[str, jax.Array]) -> Any:
    return compiled({role: operands[f"{role} {array}"] for role, array in call.arrays.items()})


def _work(draw: Draw, indices: range, barrier: Any, lock: Any) -> list[Sample]:
    end, layers = time.monotonic() + draw.seconds, []
    try:
        for index in itertools.takewhile(lambda _: time.monotonic() < end, indices):
            w, rng = draw_layer(draw.seed, index, draw.most_values), random.Random(index)
            if draw.platform == "cpu" and w.dtype == "bfloat16" and rng.random() < 0.7:
                w = w.but(dtype="float32")  # a CPU's usual type
            with jax.enable_x64(w.dtype == "float64"):
                calls = calls_of(w, draw)
                programs = [p for call in calls for p in _compile(w, call, draw, rng)]
                layers.append((jax.jit(partial(_operands, w, calls)).lower().compile(), programs))
    finally:
        barrier.wait(draw.seconds + 120)  # a worker that aborts never comes

    def runs() -> Iterator[tuple[str, Callable[[], Any]]]:
        for make, programs in layers:
            operands = make()
            yield from ((program.name, partial(program.run, operands)) for program in programs)

    with lock, jax.enable_x64():
        times = measure_each(runs())
    timed = [program for _, programs in layers for program in programs if program.name in times]
    for program in timed:
        program.sample.times[program.offer] = times[program.name]
    print(f"Timed {len(timed)} offers for {len(layers)} layers.", file=sys.stderr)
    return list({id(program.sample): program.sample for program in timed}.values())


def time_offers(draw: Draw, workers: int) -> list[Sample]:
    context = multiprocessing.get_context("spawn")
    with (
        context.Manager() as manager,
        concurrent.futures.ProcessPoolExecutor(workers, context, max_tasks_per_child=1) as pool,
    ):
        turns = manager.Barrier(workers), manager.Lock()
        shares = (range(first, sys.maxsize, workers) for first in range(workers))
        futures = [pool.submit(_work, draw, indices, *turns) for indices in shares]
        return [sample for future in futures for sample in future.result()]
