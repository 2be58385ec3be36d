"""Finds padding with copies, which ``jnp.pad`` spells as slices of an array joined to it.

Those slices would leave the canvas and come back by a gather. As one step, each position of the
border is the array shifted by a constant, which XLA fuses and transposes without a scatter.
"""

from jax_rrconv._src.transforms.passes.constants import is_never_negative
from jax_rrconv._src.transforms.program import Node, Step
from jax_rrconv._src.transforms.sizes import Dim, Size, replaced

_WIDEST = 16  # beyond this, the shifted copies cost more than the gather


def _repeated(node: Node, axis: int) -> Node | None:
    """The array of length 1 along the axis, if this is a repeat of one."""
    reshape = node.made_by("reshape")
    step = (reshape.inputs[0] if reshape else node).made_by("broadcast_in_dim")
    if not step or (reshape and reshape.params["dimensions"] is not None):
        return None
    (source,), axes = step.inputs, step.params["broadcast_dimensions"]
    long = lambda shape: [a for a, size in enumerate(shape) if size != 1]
    if [step.shape[a] for a in long(step.shape)] != [node.shape[a] for a in long(node.shape)]:
        return None
    to = dict(zip(long(step.shape), long(node.shape), strict=True))
    is_in_place = all(to[axes[a]] == a for a in long(source.shape))
    return source if is_in_place and source.shape == replaced(node.shape, {axis: 1}) else None


def _indices(node: Node, body: Node, axis: int) -> list[Dim] | None:
    """Which positions of ``body`` a part of fixed length copies."""
    if source := _repeated(node, axis):
        found = _indices(source, body, axis)
        return found and found * node.shape[axis]
    if (step := node.made_by("rev")) and tuple(step.params["dimensions"]) == (axis,):
        found = _indices(step.inputs[0], body, axis)
        return found and found[::-1]
    step = node.made_by("slice")
    if not step or step.inputs[0] is not body or node.shape[axis] > _WIDEST:
        return None
    start, strides = step.params["start_indices"][axis], step.params["strides"]
    return [start + i * (strides[axis] if strides else 1) for i in range(node.shape[axis])]


def find_border(step: Step) -> None:
    """Turns a concatenation into a ``border``, if it is one."""
    axis = step.params["dimension"]
    long = [i for i, node in enumerate(step.inputs) if isinstance(node.shape[axis], Size)]
    if len(long) != 1:
        return
    body, sides = step.inputs[long[0]], (step.inputs[: long[0]], step.inputs[long[0] + 1 :])
    found = [[_indices(part, body, axis) for part in side] for side in sides]
    if not all(map(all, found)):
        return
    before, after = ([i for part in side for i in part or ()] for side in found)
    if any(isinstance(i, Size) for i in [*before, *(i - body.shape[axis] for i in after)]):
        return  # it wraps around
    # Reflection joins one side, and then the other to that.
    inner = body.made_by("border")
    if inner and inner.params["axis"] == axis and not (before or inner.params["after"]):
        moved = [i - len(inner.params["before"]) for i in after]
        if all(map(is_never_negative, moved)):
            body, before, after = inner.inputs[0], inner.params["before"], moved
    if len(before) + len(after) <= _WIDEST:
        step.name, step.inputs = "border", [body]
        step.params = {"axis": axis, "before": before, "after": after}
