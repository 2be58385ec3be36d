"""Finds the softmax of attention's scores, whose parts would each make a pass over them."""

import numpy as np

from jax_rrconv._src.transforms.passes.constants import number
from jax_rrconv._src.transforms.program import Node, Program, Step
from jax_rrconv._src.transforms.sizes import replaced, varying_axes


def _before(node: Node, *names: str) -> Node:
    """Goes back through steps with these names, and through a maximum with minus infinity."""
    while step := node.made_by(*names, "max"):
        others = [x for x in step.inputs if step.name != "max" or number(x) != -np.inf]
        if len(others) != 1:
            break
        (node,) = others
    return node


def _reduced_axis(node: Node, name: str, of: Node) -> int | None:
    """The axis along which ``node`` is this reduction of another, and has a size of 1."""
    kept = _before(node, "convert_element_type", "stop_gradient").made_by("broadcast_in_dim")
    step = kept and _before(kept.inputs[0], "convert_element_type").made_by(name)
    if not kept or not step or _before(step.inputs[0], "convert_element_type") is not of:
        return None
    axis, *others = step.params["axes"] or (0, 0)
    is_in_place = axis not in kept.params["broadcast_dimensions"] and not others
    return axis if is_in_place and node.shape == replaced(of.shape, {axis: 1}) else None


def _as_softmax(step: Step) -> None:
    powers, total = step.inputs
    shift = (exp := powers.made_by("exp")) and exp.inputs[0].made_by("sub")
    if not shift or len(varying_axes(powers.shape)) < 2:
        return
    x, largest = shift.inputs
    axis = _reduced_axis(total, "reduce_sum", powers)
    if axis in varying_axes(x.shape) and axis == _reduced_axis(largest, "reduce_max", x):
        step.name, step.inputs, step.params = "softmax", [x], {"axis": axis}


def find_softmaxes(program: Program) -> None:
    for step in program.steps:
        if step.name == "div":
            _as_softmax(step)
    program.prune()
