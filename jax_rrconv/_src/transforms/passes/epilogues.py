"""Joins to each convolution and norm the steps after it that its kernel can do as it stores.

Those are factors and terms by channel, such as a bias or a batch norm with running statistics, then
a residual, then an activation. `rules.epilogues` turns them into the kernel's arguments.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.core import compat
from jax_rrconv._src.core.epilogue import ACTIVATIONS
from jax_rrconv._src.transforms.passes.channels import (
    is_reshape,
    keeps_precision,
    numbered,
    one_position,
)
from jax_rrconv._src.transforms.passes.constants import number
from jax_rrconv._src.transforms.passes.simplify import ELEMENTWISE
from jax_rrconv._src.transforms.program import Node, Program, Step, trace
from jax_rrconv._src.transforms.sizes import Size, collapsed, varying_axes
from jax_rrconv._src.transforms.values import is_float

Users = dict[Node, list[Step | None]]

_SPELLINGS: list[tuple[str, Callable[[Any], Any]]] = [
    ("relu", jax.nn.relu),
    ("relu6", jax.nn.relu6),
    ("sigmoid", jax.nn.sigmoid),
    ("hard_swish", jax.nn.hard_swish),
    ("silu", jax.nn.silu),
    ("gelu", jax.nn.gelu),
    ("gelu_exact", functools.partial(jax.nn.gelu, approximate=False)),
]
_LONGEST = 12  # steps in any of them


def suits_kernels(step: Step) -> bool:
    """Whether `region_conv` can run this convolution, given a shared kernel."""
    (x, kernel), params = step.inputs[:2], step.params
    _, channels, *spatial = params["dimension_numbers"].lhs_spec
    return (
        all(map(is_float, (x, kernel, *step.outputs)))
        and jnp.promote_types(x.dtype, step.outputs[0].dtype) == step.outputs[0].dtype
        and bool(varying_axes(x.shape))
        and not isinstance(x.shape[channels], Size)
        and 1 <= len(spatial) <= 3
        and params["batch_group_count"] == 1
        and 1 in (max(params["lhs_dilation"], default=1), max(params["window_strides"], default=1))
    )


def _expression(node: Node, root: Node, steps: set[Step], depth: int = _LONGEST) -> Any:
    """How a node follows from ``root``, or a new object if it needs more. It collects the steps."""
    if node is root:
        return "x"
    if (value := number(node)) is not None:
        return value
    step = node.made_by(*ELEMENTWISE, "custom_jvp_call")
    if step is None or depth == 0:
        return object()
    if not node.is_shared:
        steps.add(step)
    operands = [_expression(x, root, steps, depth - 1) for x in step.inputs]
    if step.name == "custom_jvp_call":  # only the function itself tells which derivative it has
        return compat.opened(step.params["call_jaxpr"])[0].debug_info.func_src_info, *operands
    operands = sorted(operands, key=repr) if step.name in ("add", "mul") else operands
    return step.name, node.dtype, step.params.get("y"), *operands


@functools.cache
def _activations(dtype: Any) -> dict[Any, str]:
    found = {}
    for name, function in _SPELLINGS:
        program = Program(trace(function, [Node((2,), dtype, False)]), [False])
        found[_expression(program.outputs[0], program.inputs[0], set())] = name
    return {expression: name for expression, name in found.items() if name in ACTIVATIONS}


def _find_activation(root: Node, users: Users) -> tuple[str, Node, set[Step]] | None:
    """One whose steps are all that use ``root``, or each other's results but for the last."""
    candidates = [root]
    for node in candidates:
        steps: set[Step] = set()
        if name := _activations(root.dtype).get(_expression(node, root, steps)):
            inner = [root, *(step.outputs[0] for step in steps if step is not node.step)]
            if node.shape == root.shape and all(steps.issuperset(users[x]) for x in inner):
                return name, node, steps
        if len(candidates) < 2 * _LONGEST:
            following = (
                s for s in users[node] if s and s.name in (*ELEMENTWISE, "custom_jvp_call")
            )
            candidates += [step.outputs[0] for step in following]
    return None


@dataclasses.dataclass(frozen=True)
class _Chain:
    last: Node
    steps: frozenset[Step] = frozenset()
    links: tuple[tuple[str, Node], ...] = ()  # the name of a step, or "residual", and its operand
    activation: str | None = None


def _link(head: Step, chain: _Chain, step: Step, channels: np.ndarray) -> str | None:
    """The part that a step with two operands can play."""
    shape, names = one_position(step.shape, head.params["unfused_shape"]), dict(chain.links)
    other = step.inputs[step.inputs[0] is chain.last]
    is_in_order = step.inputs[0] is chain.last or step.name in ("add", "mul")
    if other is chain.last or not is_in_order or shape is None or step.shape != chain.last.shape:
        return None
    if not other.is_shared:
        fits = step.name == "add" and other.shape == step.shape and "residual" not in names
        return "residual" if fits else None
    entries = np.broadcast_to(numbered(other.shape), shape) if set(other.shape) != {1} else None
    if other.shape and entries is not None and (entries.ravel() != channels).any():
        return None
    # A factor goes into a convolution's weights, where float16 could overflow or vanish.
    can_scale = "residual" not in names and (
        head.name == "norm" or head.inputs[0].dtype != jnp.float16
    )
    return step.name if step.name in ("add", "sub") or can_scale else None


def _chains(head: Step, users: Users, taken: set[Step]) -> Iterator[_Chain]:
    """Longer and longer ones."""
    shape = collapsed(head.params["unfused_shape"])
    channels = numbered(shape)
    if head.name != "norm":
        axis = head.params["dimension_numbers"].out_spec[1]
        channels = np.indices(shape, sparse=True)[axis] + 0 * channels
    chain = _Chain(head.outputs[0])
    while True:
        yield chain
        if not chain.activation and (found := _find_activation(chain.last, users)):
            chain = _Chain(found[1], chain.steps | found[2], chain.links, found[0])
            continue
        step, *others = users[chain.last] or [None]
        if step is None or others or step in taken:
            return
        links = chain.links
        if step.name in ("add", "sub", "mul", "div") and not chain.activation:
            if not (name := _link(head, chain, step, channels.ravel())):
                return
            links += ((name, step.inputs[step.inputs[0] is chain.last]),)
        elif not (is_reshape(step) or keeps_precision(step, head.inputs[0])):
            return
        chain = _Chain(step.outputs[0], chain.steps | {step}, links, chain.activation)


def _can_end(head: Step, chain: _Chain) -> bool:
    dtype, residual = chain.last.dtype, dict(chain.links).get("residual", chain.last)
    is_useful = not (chain.steps and is_reshape(chain.last.step))  # type: ignore[arg-type]
    return (
        is_useful
        and residual.dtype == dtype
        and (head.name == "norm" or dtype == head.outputs[0].dtype)
    )


def fuse_epilogues(program: Program) -> None:
    users, taken, fused = program.users(), set[Step](), {}
    for head in program.steps:
        is_conv = head.name == "conv_general_dilated" and head.inputs[1].is_shared
        if head.name != "norm" and not (is_conv and suits_kernels(head)):
            continue
        head.params = {"unfused_shape": head.shape, **head.params}
        *_, chain = (chain for chain in _chains(head, users, taken) if _can_end(head, chain))
        if chain.steps:
            names, operands = [name for name, _ in chain.links], [x for _, x in chain.links]
            params = {**head.params, "links": names, "activation": chain.activation}
            # It takes the place of the last step, by when the residual has been made.
            step = Step(head.name, head.inputs + operands, params, head.origin, [chain.last])
            fused[chain.last.step] = step
            taken |= {head, *chain.steps}
    program.steps = [fused.get(s, s) for s in program.steps if s in fused or s not in taken]
