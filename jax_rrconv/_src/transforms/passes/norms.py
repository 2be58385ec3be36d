"""Finds group, instance and RMS norms over the varying axes, however a library spells them.

Each value gets a `Fact` that says which part of a norm it is, from those of its operands. A value
that turns out to be the whole norm is then made by one step, and the parts are dropped.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from jax_rrconv._src.transforms.passes.channels import (
    is_reshape,
    keeps_precision,
    numbered,
    one_position,
)
from jax_rrconv._src.transforms.passes.constants import integer, number
from jax_rrconv._src.transforms.program import Node, Program, Step
from jax_rrconv._src.transforms.sizes import varying_axes
from jax_rrconv._src.transforms.values import is_float

# From a step and the kinds of its operands to the kind of its result. "c" is x less its mean, "v"
# is the variance or the mean of squares, and "r" the reciprocal of the root of that plus epsilon.
_TABLE = {
    ("square", "x"): "x^2",
    ("square", "c"): "c^2",
    ("reduce_sum", "x"): "sum",
    ("reduce_sum", "x^2"): "sum of x^2",
    ("reduce_sum", "c^2"): "sum of c^2",
    ("div", "sum", "count"): "mean",
    ("div", "sum of x^2", "count"): "mean of x^2",
    ("div", "sum of c^2", "count"): "v",
    ("square", "mean"): "mean^2",
    ("sub", "mean of x^2", "mean^2"): "v",
    ("max", "v", "zero"): "v",
    ("sub", "x", "mean"): "c",
    ("add", "v", "number"): "v + epsilon",
    ("rsqrt", "v + epsilon"): "r",
    ("sqrt", "v + epsilon"): "1 / r",
    ("div", "one", "1 / r"): "r",
    ("mul", "c", "r"): "norm",
    ("div", "c", "1 / r"): "norm",
    ("add", "mean of x^2", "number"): "square + epsilon",
    ("rsqrt", "square + epsilon"): "rms r",
    ("sqrt", "square + epsilon"): "1 / rms r",
    ("mul", "x", "rms r"): "rms norm",
    ("div", "x", "1 / rms r"): "rms norm",
    # Flax scales r. Keras does too, and adds (bias - mean * r) to x * r.
    ("mul", "r", "shared"): "r",
    ("mul", "rms r", "shared"): "rms r",
    ("neg", "mean"): "-mean",
    ("mul", "-mean", "r"): "-mean * r",
    ("add", "-mean * r", "shared"): "-mean * r",
    ("mul", "x", "r"): "x * r",
    ("add", "x * r", "-mean * r"): "norm",
}
_BINARY = {key[0] for key in _TABLE if len(key) == 3}


class Fact(NamedTuple):
    kind: str
    x: Node
    groups: np.ndarray | None = None  # for each channel of x
    entries: np.ndarray | None = None  # of a statistic: for each element, its group
    epsilon: float | None = None
    scale: Step | None = None  # the steps that brought them in
    bias: Step | None = None


def _as_x(node: Node) -> Fact | None:
    """Any array is the x of a possible norm. So are its reshapes, and its copies in wider types."""
    if not varying_axes(node.shape) or not is_float(node):
        return None
    x = node
    while (step := x.step) and step.inputs:
        is_copy = is_reshape(step) or keeps_precision(step, step.inputs[0])
        if not is_copy or one_position(node.shape, step.inputs[0].shape) is None:
            break
        x = step.inputs[0]
    return Fact("x", x)


def _carried(step: Step, fact: Fact) -> Fact | None:
    """Through a change of shape or type."""
    if keeps_precision(step, step.inputs[0]):
        return fact
    if fact.scale or fact.bias or not (is_reshape(step) or step.name == "broadcast_in_dim"):
        return None
    if fact.entries is None:
        return fact if is_reshape(step) else None
    if varying_axes(step.shape):
        return None
    if is_reshape(step):
        return fact._replace(entries=fact.entries.reshape(step.shape))
    axes = step.params["broadcast_dimensions"]
    if list(axes) != sorted(axes):
        return None
    entries = np.expand_dims(fact.entries, [a for a in range(len(step.shape)) if a not in axes])
    return fact._replace(entries=np.broadcast_to(entries, step.shape))


def _summed(step: Step, fact: Fact) -> Fact | None:
    (node,), axes = step.inputs, step.params["axes"]
    shape = one_position(node.shape, fact.x.shape)
    if shape is None or varying_axes(step.shape):
        return None
    entries = numbered(step.shape)
    groups = np.broadcast_to(np.expand_dims(entries, axes), shape).ravel()
    is_in_runs = (np.diff(groups) >= 0).all()
    is_same = fact.groups is None or np.array_equal(fact.groups, groups)
    return fact._replace(groups=groups, entries=entries) if is_in_runs and is_same else None


def _merged(step: Step, a: Fact, b: Fact) -> Fact | None:
    """Of two operands that are parts of the same norm. The second is a statistic."""
    assert b.groups is not None and b.entries is not None
    if a.x is not b.x or not (a.groups is None or np.array_equal(a.groups, b.groups)):
        return None
    if a.epsilon is not None and (a.epsilon, a.scale) != (b.epsilon, b.scale):
        return None
    if a.entries is not None:
        is_alike = np.array_equal(*np.broadcast_arrays(a.entries, b.entries))
        return b._replace(entries=np.broadcast_to(b.entries, step.shape)) if is_alike else None
    shape = one_position(step.shape, a.x.shape)
    if shape is None or math.prod(step.shape) != math.prod(a.x.shape):
        return None
    is_alike = np.array_equal(np.broadcast_to(b.entries, shape).ravel(), b.groups)
    return b._replace(entries=None) if is_alike else None


def _with_operand(step: Step, fact: Fact, other: Node) -> tuple[str, Fact | None]:
    """The kind of an operand that is no part of the norm, and the fact with it."""
    if fact.entries is None or fact.groups is None or varying_axes(step.shape):
        return "", None
    fact = fact._replace(entries=np.broadcast_to(fact.entries, step.shape))
    if step.name == "div":
        count = math.prod(fact.x.shape) // (int(fact.groups[-1]) + 1)  # type: ignore[index]
        return "count" if integer(other) is count else "one" * (number(other) == 1), fact
    if step.name == "max":
        return "zero" * (number(other) == 0), fact
    if fact.epsilon is None:
        epsilon = number(other)
        return "number" * (epsilon is not None and epsilon >= 0), fact._replace(epsilon=epsilon)
    role = "scale" if step.name == "mul" else "bias"
    changes: Any = {role: step}
    return "shared" * (other.is_shared and not getattr(fact, role)), fact._replace(**changes)


def _infer(step: Step, facts: dict[Node, Fact]) -> Fact | None:
    name, nodes = step.name, step.inputs
    is_power = name == "integer_pow" and step.params["y"] == 2
    if is_power or (name == "mul" and nodes[0] is nodes[1]):
        name, nodes = "square", nodes[:1]
    if len(nodes) == 1:
        if nodes[0] in facts and (carried := _carried(step, facts[nodes[0]])):
            return carried
        fact = facts.get(nodes[0])
        fact = fact if fact and (name, fact.kind) in _TABLE else _as_x(nodes[0])
        if not fact or (name, fact.kind) not in _TABLE:
            return None
        kind, fact = _TABLE[name, fact.kind], _summed(step, fact) if name == "reduce_sum" else fact
        return fact and fact._replace(kind=kind)
    if name not in _BINARY or not any(node in facts for node in nodes):
        return None
    for a, b in [nodes, nodes[::-1]] if name in ("add", "mul", "max") else [nodes]:
        for first in facts.get(a), _as_x(a):
            if not (first and (second := facts.get(b))):
                continue
            whole = _TABLE.get((name, first.kind, second.kind))
            if whole and (fact := _merged(step, first, second)):
                return fact._replace(kind=whole)
        for known, other, order in (a, b, 1), (b, a, -1):
            if known in facts and other not in facts:
                kind, fact = _with_operand(step, facts[known], other)
                if fact and (key := (name, *(fact.kind, kind)[::order])) in _TABLE:
                    return fact._replace(kind=_TABLE[key])
    return None


def _norm_steps(step: Step, fact: Fact) -> list[Step]:
    """The scale and the bias are steps of their own, which `fuse_epilogues` joins to the norm."""
    assert fact.groups is not None
    params = {
        "unfused_shape": fact.x.shape, "groups": int(fact.groups[-1]) + 1,
        "epsilon": fact.epsilon, "center": fact.kind == "norm",
    }  # fmt: skip
    steps = [Step("norm", [fact.x], params, step.origin).giving(*step.outputs)]
    for original in filter(None, (fact.scale, fact.bias)):
        inputs = [steps[-1].outputs[0], *(node for node in original.inputs if node.is_shared)]
        steps.append(dataclasses.replace(original, inputs=inputs).giving(*step.outputs))
    return steps


def find_norms(program: Program) -> None:
    facts: dict[Node, Fact] = {}
    steps = []
    for step in program.steps:
        fact = _infer(step, facts) if len(step.outputs) == 1 else None
        if fact and fact.kind.endswith("norm"):
            steps += _norm_steps(step, fact)
            steps[-1].outputs, step.outputs[0].step = step.outputs, steps[-1]
            continue
        steps.append(step)
        if fact:
            facts[step.outputs[0]] = fact
    program.steps = steps
    program.prune()
