"""Puts simpler steps in the place of those that JAX traces for sizes that it does not know."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.core import compat
from jax_rrconv._src.core.operation import Operation
from jax_rrconv._src.transforms.passes.borders import find_border
from jax_rrconv._src.transforms.passes.constants import (
    Ramp,
    integer,
    is_never_negative,
    number,
    ramp,
)
from jax_rrconv._src.transforms.passes.library import expand_operation
from jax_rrconv._src.transforms.passes.resize import resize
from jax_rrconv._src.transforms.program import Node, Program, Step, Substitute, varies
from jax_rrconv._src.transforms.sizes import Size, replaced, varying_axes

ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic
    lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square or polygamma
    population_count pow real reduce_precision regularized_incomplete_beta rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stage
    stop_gradient sub tan tanh tanpi xor zeta
""".split()  # noqa: SIM905

_POOLS = {"reduce_window_sum": 0, "reduce_window_max": -np.inf, "reduce_window_min": np.inf}


def _unchanged(node: Node) -> Substitute:
    return (lambda x: x), [node]


def _as_slice(step: Step, ramps: dict[int, Ramp], sizes: Any, order: Any) -> Substitute | None:
    """A slice with these starts and sizes, transposed, and with axes of 1 added or dropped."""
    x = step.inputs[0]
    every = [ramps.get(axis, Ramp(0)) for axis in range(len(x.shape))]
    starts, strides = [r.start for r in every], [1 if r.axis is None else r.step for r in every]
    if any(isinstance(stride, Size) or stride < 1 for stride in strides):
        return None
    stops = [start + (n - 1) * k + 1 for start, n, k in zip(starts, sizes, strides, strict=True)]
    if not all(map(is_never_negative, [*starts, *map(operator.sub, x.shape, stops)])) or 0 in sizes:
        return None
    return (lambda x: lax.slice(x, starts, stops, strides).transpose(order).reshape(step.shape)), [
        x
    ]


def _ramps(indices: Node, axes: Sequence[int]) -> dict[int, Ramp] | None:
    """For each axis that a gather or scatter indexes, if all their indices are known."""
    joined = indices.made_by("concatenate")
    is_by_column = joined and joined.params["dimension"] == len(indices.shape) - 1
    columns = joined.inputs if joined and is_by_column else [indices]
    found = [known for column in columns if column.shape[-1] == 1 and (known := ramp(column))]
    return dict(zip(axes, found, strict=True)) if len(found) == len(axes) else None


def _gather(step: Step) -> Substitute | None:
    """With sizes that it does not know, JAX makes a gather of any ``x[...]``."""
    (x, indices), numbers = step.inputs, step.params["dimension_numbers"]
    if (ramps := _ramps(indices, numbers.start_index_map)) is None or numbers.operand_batching_dims:
        return None
    batch = [axis for axis in range(len(step.shape)) if axis not in numbers.offset_dims]
    running = {axis: r.axis for axis, r in ramps.items() if r.axis is not None}
    kept = (axis for axis in range(len(x.shape)) if axis not in numbers.collapsed_slice_dims)
    to = dict(zip(kept, numbers.offset_dims, strict=True))
    if sorted(running.values()) != list(range(len(batch))) or set(running) & set(to):
        return None
    to |= {axis: batch[i] for axis, i in running.items()}
    sizes = [step.shape[to[axis]] if axis in to else 1 for axis in range(len(x.shape))]
    return _as_slice(step, ramps, sizes, sorted(range(len(sizes)), key=lambda a: to.get(a, -1)))


def _dynamic_slice(step: Step) -> Substitute | None:
    starts = list(map(integer, step.inputs[1:]))
    if any(start is None for start in starts):
        return None
    return _as_slice(step, dict(enumerate(map(Ramp, starts))), step.shape, range(len(starts)))


def _slice(step: Step) -> Substitute | None:
    return _unchanged(step.inputs[0]) if step.shape == step.inputs[0].shape else None


def _select(step: Step) -> Substitute | None:
    which = integer(step.inputs[0])
    return _unchanged(step.inputs[1 + which]) if isinstance(which, int) else None


def _concatenate(step: Step) -> Substitute | None:
    parts = [node for node in step.inputs if 0 not in node.shape]
    join = lambda *parts: lax.concatenate(parts, step.params["dimension"])
    return (join, parts) if 0 < len(parts) < len(step.inputs) else None


def _stack(step: Step) -> Substitute:
    axis = step.params["axis"]
    return (lambda *xs: lax.concatenate([jnp.expand_dims(x, axis) for x in xs], axis)), step.inputs


def _split(step: Step) -> Substitute:
    axis = step.params["axis"]
    ends = itertools.accumulate(step.params.get("sizes") or [1] * len(step.outputs), initial=0)
    parts = list(zip(itertools.pairwise(ends), step.outputs, strict=True))
    cut = lambda x: [lax.slice_in_dim(x, *ends, 1, axis).reshape(y.shape) for ends, y in parts]
    return cut, step.inputs


def _tile(step: Step) -> Substitute:
    (x,), repeats = step.inputs, step.params["reps"]
    shape = [n for pair in zip(repeats, x.shape, strict=True) for n in pair]
    tile = lambda x: lax.broadcast_in_dim(x, shape, range(1, len(shape), 2)).reshape(step.shape)
    return tile, [x]


def _join_padding(step: Step) -> Substitute | None:
    """A window skips its padding, which then needs no pass of its own and no gap."""
    pad, is_pool = step.inputs[0].made_by("pad"), step.name in _POOLS
    if not pad or number(pad.inputs[1]) != _POOLS.get(step.name, 0):
        return None
    config = pad.params["padding_config"]
    axes = range(len(config)) if is_pool else step.params["dimension_numbers"].lhs_spec[2:]
    is_plain = (
        set(step.params["base_dilation" if is_pool else "lhs_dilation"]) == {1}
        and all(c == (0, 0, 0) or (axis in axes and c[2] == 0) for axis, c in enumerate(config))
        and all(is_never_negative(n) for amounts in config for n in amounts)
        and not any(isinstance(low, Size) and low.slope for low, _, _ in config)
    )
    pairs = zip(axes, step.params["padding"], strict=True)
    padding = tuple((low + config[axis][0], high + config[axis][1]) for axis, (low, high) in pairs)
    call = functools.partial(step.bind, padding=padding)
    return (call, [pad.inputs[0], *step.inputs[1:]]) if is_plain else None


def _pool(step: Step) -> Substitute | None:
    """A window that is a whole varying axis is a reduction."""
    (x,), params = step.inputs, step.params
    window, axes = params["window_dimensions"], varying_axes(params["window_dimensions"])
    is_whole = lambda a: window[a] is x.shape[a] and params["padding"][a] == (0, 0)
    if not axes or not all(is_whole(a) and params["base_dilation"][a] == 1 for a in axes):
        return _join_padding(step)
    ones = dict.fromkeys(axes, 1)
    changes = {
        name: replaced(params[name], ones) for name in ("window_dimensions", "window_strides")
    }
    reduce = getattr(jnp, step.name.removeprefix("reduce_window_"))
    return (lambda x: step.bind(reduce(x, axes, keepdims=True).astype(x.dtype), **changes)), [x]


def _scatter(step: Step) -> Substitute | None:
    """``x.at[1:].add(y)``, and the gradient of a slice."""
    (x, indices, updates), numbers = step.inputs, step.params["dimension_numbers"]
    ramps, sizes = _ramps(indices, numbers.scatter_dims_to_operand_dims), iter(updates.shape)
    if ramps is None or len(indices.shape) > 1 or numbers.operand_batching_dims:
        return None
    shape = [1 if a in numbers.inserted_window_dims else next(sizes) for a in range(len(x.shape))]
    starts = [ramps.get(axis, Ramp(0)).start for axis in range(len(shape))]
    config = [(a, n - a - size, 0) for a, n, size in zip(starts, x.shape, shape, strict=True)]
    if not all(is_never_negative(n) for amounts in config for n in amounts):
        return None

    def update(x: jax.Array, updates: jax.Array) -> jax.Array:
        new = lax.pad(updates.reshape(shape), np.zeros((), x.dtype), config)
        inside = lax.pad(jnp.ones(shape, bool), False, config)
        return jnp.where(inside, new if step.name == "scatter" else x + new, x)

    return update, [x, updates]


def _expand(step: Step) -> Substitute | None:
    """A step that gives integers, such as a binary search, has no derivative rule to lose."""
    is_integral = all(jnp.issubdtype(node.dtype, jnp.integer) for node in step.outputs)
    expand = compat.expansion(step.origin[0])
    return (expand, step.inputs) if expand and is_integral else None


_SUBSTITUTES: dict[str, Callable[[Step], Substitute | None]] = {
    "slice": _slice,
    "gather": _gather,
    "scatter": _scatter,
    "scatter-add": _scatter,
    "dynamic_slice": _dynamic_slice,
    "concatenate": _concatenate,
    "stack": _stack,
    "split": _split,
    "unstack": _split,
    "tile": _tile,
    "conv_general_dilated": _join_padding,
    "jit": resize,
    "call_hi_primitive": _expand,
    **dict.fromkeys(_POOLS, _pool),
}


def _substitute(step: Step) -> Substitute | None:
    if step.name == "select_n":
        return _select(step)
    if isinstance(step.origin[0].primitive, Operation) and varies(step):
        return expand_operation(step)
    return _SUBSTITUTES[step.name](step) if step.name in _SUBSTITUTES and varies(step) else None


def _narrowed(node: Node, new_steps: list[Step]) -> Node:
    """Elementwise steps broadcast by themselves, in whichever layout their other operands have."""
    if not (step := node.made_by("broadcast_in_dim")):
        return node
    (source,), axes = step.inputs, step.params["broadcast_dimensions"]
    source = _narrowed(source, new_steps)
    added = set(varying_axes(node.shape)) - {axes[axis] for axis in varying_axes(source.shape)}
    if not added:
        return node
    shape = replaced(node.shape, dict.fromkeys(added, 1))
    new_steps.append(Step(step.name, [source], {**step.params, "shape": shape}, step.origin))
    return new_steps[-1].giving(Node(shape, node.dtype, False)).outputs[0]


def _counted(node: Node, stand_in: int | None, new_steps: list[Step]) -> Node:
    if stand_in is None or node.number != stand_in:
        return node
    new_steps.append(Step("item_count", [], {}, ()).giving(node))
    return new_steps[-1].outputs[0]


def simplified(jaxpr: Any, shared: Sequence[bool], stand_in: int | None = None) -> Program:
    """``stand_in`` is the number with which the count of items was traced."""
    program, steps = Program(jaxpr, shared, _substitute), list[Step]()
    for step in program.steps:
        if step.name == "convert_element_type" and (size := step.inputs[0].made_by("dim_as_value")):
            # As a Python int does, a size may be too large for 32 bits and still suit a float.
            step.name, step.inputs, step.params = size.name, [], size.params
        if step.name == "concatenate":
            find_border(step)
        if step.name in ELEMENTWISE:
            step.inputs = [_narrowed(node, steps) for node in step.inputs]
        step.inputs = [_counted(node, stand_in, steps) for node in step.inputs]
        steps.append(step)
    program.outputs = [_counted(node, stand_in, steps) for node in program.outputs]
    program.steps = steps
    program.prune()
    return program
