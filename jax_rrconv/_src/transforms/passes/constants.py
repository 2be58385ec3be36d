"""Works out the integers that a program computes from its sizes alone."""

import operator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.transforms.program import Node
from jax_rrconv._src.transforms.sizes import Dim, Size


class Ramp(NamedTuple):
    """An array of ``start + step * index``, with the index along one axis."""

    start: Dim
    step: Dim = 0
    axis: int | None = None


def is_never_negative(size: Dim) -> bool:
    """For the items that suit the function. The samples suggest it, and a condition makes sure."""
    if isinstance(size, Size) and size.scope.samples(size).min() < 0:
        return False
    return bool(size >= 0)


def _less(a: Ramp, b: Ramp) -> Ramp | None:
    start, step = a.start - b.start, a.step - b.step
    if is_never_negative(start) and is_never_negative(step):
        return Ramp(0)
    return Ramp(1) if step == 0 and is_never_negative(-1 - start) else None


def _combine(name: str, a: Ramp, b: Ramp) -> Ramp | None:
    if a.axis is not None and b.axis is not None:
        return None
    axis = b.axis if a.axis is None else a.axis
    if name in ("lt", "gt"):
        return _less(a, b) if name == "lt" else _less(b, a)
    if name == "mul":
        return Ramp(a.start * b.start, a.step * b.start + b.step * a.start, axis)
    combine = getattr(operator, name)
    return Ramp(combine(a.start, b.start), combine(a.step, b.step), axis)


def ramp(node: Node, depth: int = 16) -> Ramp | None:
    """None if it is anything else."""
    if (step := node.step) is None or depth == 0:
        is_whole = isinstance(node.number, int | float) and float(node.number).is_integer()
        return Ramp(int(node.number)) if is_whole else None
    if node.dtype.itemsize < 4 and node.dtype != np.bool_:  # it may wrap or be rounded
        return None
    if step.name == "dim_as_value":
        return Ramp(step.params["dim"])
    if step.name == "iota":
        return Ramp(0, 1, step.params["dimension"])
    known = ("convert_element_type", "copy", "broadcast_in_dim", "select_n", "add", "sub", "mul")
    if step.name not in (*known, "lt", "gt") or not (first := ramp(step.inputs[0], depth - 1)):
        return None
    if step.name == "select_n":
        is_known = first.axis is None and not isinstance(first.start, Size)
        return ramp(step.inputs[1 + first.start], depth - 1) if is_known else None
    if len(step.inputs) == 2:
        second = ramp(step.inputs[1], depth - 1)
        return second and _combine(step.name, first, second)
    if first.axis is not None and step.name == "broadcast_in_dim":
        axis = step.params["broadcast_dimensions"][first.axis]
        is_repeated = step.inputs[0].shape[first.axis] == 1
        return Ramp(first.start) if is_repeated else first._replace(axis=axis)
    return None if node.dtype == jnp.bool_ and step.inputs[0].dtype != jnp.bool_ else first


def integer(node: Node) -> Dim | None:
    """The int or size that fills this array."""
    found = ramp(node)
    return found.start if found and found.axis is None else None


def number(node: Node) -> float | None:
    """The constant that fills this array."""
    if step := node.made_by("broadcast_in_dim", "convert_element_type"):
        value = number(step.inputs[0])
        return None if value is None else np.asarray(value).astype(node.dtype).item()
    return node.number
