"""The least time that a device's memory and arithmetic allow for a convolution."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax

from benchmarks.contenders import ours
from benchmarks.workloads import Workload


class Rates(NamedTuple):
    """What a device sustains, in units of 10^12 a second. All but the first are multiply-adds."""

    bytes: float
    float32: float
    tf32: float
    half: float


H100 = Rates(bytes=3.0, float32=30, tf32=200, half=400)


def _bytes(arrays: Any) -> int:
    return sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(arrays))


def _share_of_results(w: Workload) -> float:
    """How many of the outputs have to be computed."""
    return 1 if w.partial or w.density is None else w.density


def _share_of_x(w: Workload) -> float:
    """How much of x has to be read, at the least."""
    if w.mixer is None:
        return _share_of_results(w)
    return len({part.start for part in w.mixer.slices().values()}) * w.channels / w.shape[-1]


def _multiply_adds(w: Workload, y: Any) -> float:
    pixels = math.prod(w.shape[:-1] if w.resampling == "transpose" else y.shape[:-1])
    pixels *= (w.pool or 1) ** len(w.window)
    return float(pixels * math.prod(w.kernel_shape) * _share_of_results(w))


def limit(w: Workload, rates: Rates = H100) -> list[float]:
    """Microseconds for the forward pass and for a training step: bytes or products, if slower.

    The backward pass reads the operands again, and dy, and writes each gradient once. Depthwise
    products count at the float32 rate, which tensor cores can beat on long windows.
    """
    a = jax.eval_shape(w.inputs)
    y = jax.eval_shape(partial(ours, w), a)
    operands = _bytes(a.x) * _share_of_x(w) + _bytes([a.kernel, a.bias, a.regions])
    forward = operands + _bytes(y) + _bytes(a.residual) * _share_of_results(w)
    backward = operands + _bytes(y) * _share_of_results(w) + _bytes([a.x, a.kernel, a.residual])
    if w.statistic == "mean":  # its gradient needs no x
        backward -= _bytes(a.x)
    elif w.statistic:  # a norm reads what it sums twice, and the residual for the slope
        forward += _bytes(a.x)
        backward += _bytes([a.x, y, a.residual if w.activation else None])

    on_tensor_cores = rates.tf32 if w.dtype == "float32" else rates.half
    rate = rates.float32 if w.kernel_shape[-2] == 1 else on_tensor_cores
    products = _multiply_adds(w, jax.tree.leaves(y)[0]) / rate
    times = [(forward / rates.bytes, products), ((forward + backward) / rates.bytes, 3 * products)]
    return [max(pair) / 1e6 for pair in times]
