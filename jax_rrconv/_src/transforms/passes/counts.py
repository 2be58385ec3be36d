"""Tells each use of a size as a number which array's positions it counts.

A region's count differs from grid to grid in ways that the formula cannot show: ``height * width``
may as well be four channels on a grid of half the size.
"""

from jax_rrconv._src.transforms.program import Node, Program, Step
from jax_rrconv._src.transforms.sizes import varying_axes


def _nearest_array(nodes: list[Node]) -> list[Node]:
    """The first with varying axes among these and what they are made from, if there is one."""
    for node in nodes:
        if varying_axes(node.shape):
            return [node]
        nodes += [x for x in (node.step.inputs if node.step else ()) if x not in nodes]
    return []


def attach_counts(program: Program) -> None:
    """The array becomes an operand of the size, whose steps move down to their first use."""
    waiting: dict[Node, Step] = {}
    steps: list[Step] = []

    def release(node: Node, array: list[Node]) -> None:
        if step := waiting.pop(node, None):
            for operand in step.inputs:
                release(operand, array)
            step.inputs = array if step.name == "dim_as_value" else step.inputs
            steps.append(step)

    for step in program.steps:
        others = [node for node in step.inputs if node not in waiting]
        is_number = len(others) < len(step.inputs) and all(node.is_shared for node in others)
        if step.name == "dim_as_value" or (is_number and len(step.outputs) == 1 and not step.shape):
            waiting[step.outputs[0]] = step
            continue
        for node in waiting.keys() & step.inputs:
            release(node, _nearest_array(list(others)))
        steps.append(step)
    for node in list(waiting):
        release(node, [])
    program.steps = steps
