"""Runs one item's jaxpr on all items at once, step by step. The rules are in `rules`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jax_rrconv._src.core import compat
from jax_rrconv._src.transforms.errors import NoRule
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import may_have_gradient, settled
from jax_rrconv._src.transforms.passes.counts import attach_counts
from jax_rrconv._src.transforms.passes.epilogues import fuse_epilogues
from jax_rrconv._src.transforms.passes.norms import find_norms
from jax_rrconv._src.transforms.passes.simplify import simplified
from jax_rrconv._src.transforms.passes.softmax import find_softmaxes
from jax_rrconv._src.transforms.program import Step, varies
from jax_rrconv._src.transforms.values import Layout, Operand, Value, masked

# From the items, a step and its operands to its result, or a list of them.
Rule = Callable[..., Any]
_R = TypeVar("_R", bound=Rule)
RULES: dict[str, Rule] = {}
_ALWAYS: set[str] = set()


def rule(names: str, *, always: bool = False) -> Callable[[_R], _R]:
    """Registers a rule for these steps.

    It is asked only where something depends on the item's size, unless it is for ``always``.
    """

    def register(function: _R) -> _R:
        RULES.update(dict.fromkeys(names.split(), function))
        _ALWAYS.update(names.split() * always)
        return function

    return register


def is_shared(step: Step, *operands: Operand) -> bool:
    """Whether nothing about it depends on the item, so that it can run as it is."""
    return not any(isinstance(x, Value) for x in operands) and not varies(step)


def without_varying_axes(items: Items, step: Step, *operands: Operand) -> list[Operand]:
    """Any primitive at all, by ``vmap``.

    An unused slot gets a copy of an item and no cotangent, so that it adds 0, and never NaN, to the
    gradient of a shared operand.
    """
    if not any(isinstance(x, Value) for x in operands):
        return _as_list(step.bind(*operands))

    def filled(x: Value) -> jax.Array:
        valid = items.valid.reshape(-1, *[1] * len(x.shape))
        copy = jnp.asarray(x.data)[jnp.argmax(items.valid), None]
        copy = jnp.where(jnp.any(items.valid), copy, jnp.zeros_like(copy))
        return jnp.where(valid, x.data, copy)

    arrays = [filled(x) if isinstance(x, Value) else x for x in operands]
    axes = [0 if isinstance(x, Value) else None for x in operands]
    results = _as_list(jax.vmap(step.bind, axes)(*arrays))
    layouts = (Layout(node.shape) for node in step.outputs)
    return [
        Value(masked(items, layout, data) if may_have_gradient(data) else data, layout)
        for data, layout in zip(results, layouts, strict=True)
    ]


def _as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, list | tuple) else [results]


def _apply(items: Items, step: Step, operands: list[Operand]) -> list[Operand]:
    if step.name not in _ALWAYS and not varies(step):
        return without_varying_axes(items, step, *operands)
    if step.name not in RULES:
        raise NoRule("there is no rule for it on arrays with axes that vary")
    return [settled(items, x) for x in _as_list(RULES[step.name](items, step, *operands))]


def run(items: Items, jaxpr: Any, operands: Sequence[Operand], fuse: bool = True) -> list[Operand]:
    """``fuse`` must be false for a program that JAX will transpose."""
    program = simplified(jaxpr, [not isinstance(x, Value) for x in operands], items.stand_in)
    if fuse:
        find_softmaxes(program)
        find_norms(program)
        fuse_epilogues(program)
    if not items.are_boxes:
        attach_counts(program)
    values = dict(zip(program.inputs, operands, strict=True))
    read = lambda node: values.get(node, node.constant)
    last_users = {node: users[-1] for node, users in program.users().items()}
    for step in program.steps:
        try:
            with (
                compat.keeping_types([*step.inputs, *step.outputs]),
                jax.numpy_dtype_promotion("standard"),
            ):
                results = _apply(items, step, list(map(read, step.inputs)))
        except NoRule as reason:
            raise step.refusal(reason) from None
        values.update(zip(step.outputs, results, strict=True))
        for node in step.inputs:  # outside jit, this frees the memory
            if last_users[node] is step:
                values.pop(node, None)
    return list(map(read, program.outputs))
