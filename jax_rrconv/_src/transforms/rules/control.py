"""Steps that hold programs of their own: loops, branches and checkpoints."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.core import compat
from jax_rrconv._src.core.primitives import vary_alike
from jax_rrconv._src.transforms.errors import NoRule
from jax_rrconv._src.transforms.interpreter import is_shared, rule, run, without_varying_axes
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import laid_out, stacked
from jax_rrconv._src.transforms.program import Step, varies
from jax_rrconv._src.transforms.sizes import Size, varying_axes
from jax_rrconv._src.transforms.values import Layout, Operand, Value, layout_for, masked

Form = Layout | None  # None for a shared array


def form_of(x: Operand) -> Form:
    return x.layout if isinstance(x, Value) else None


def in_forms(items: Items, operands: Sequence[Operand], forms: Sequence[Form]) -> list[Operand]:
    pairs = zip(operands, forms, strict=True)
    # Inside shard_map, a value's type also says which mesh axes it varies over.
    typed = lambda x: Value(vary_alike([x.data, items.valid])[0], x.layout)
    return [x if form is None else typed(laid_out(items, x, form)) for x, form in pairs]


def _forms_of(items: Items, jaxpr: Any, operands: Sequence[Operand]) -> list[Form]:
    """Those of its results."""
    return list(map(form_of, jax.eval_shape(lambda: run(items.inner(), jaxpr, operands))))


def _uses_named_axis(items: Items, eqn: Any) -> bool:
    if items.axis_name is None:
        return False
    inner = [eqn for jaxpr in compat.inner_jaxprs(eqn) for eqn in jaxpr.eqns]
    return (
        any(getattr(effect, "name", None) == items.axis_name for effect in eqn.effects)
        or any(np.all(getattr(var, "val", 0) == items.stand_in) for var in eqn.invars)
        or any(_uses_named_axis(items, eqn) for eqn in inner)
    )


def unless_shared(function: Callable[..., Any]) -> Callable[..., Any]:
    def choose(items: Items, step: Step, *operands: Operand) -> Any:
        with step.origin[0].ctx.manager:  # such jaxprs cannot run once their mesh axes are Auto
            has_explicit_types = bool(jax.sharding.get_abstract_mesh().explicit_axes)
        can_run = not (has_explicit_types or _uses_named_axis(items, step.origin[0]))
        if can_run and is_shared(step, *operands):
            return step.bind(*operands)
        return function(items, step, *operands)

    return choose


@rule("remat2", always=True)
def _checkpoint(items: Items, step: Step, *operands: Operand) -> Any:
    body = lambda operands: run(items.inner(), step.params["jaxpr"], operands)
    prevent_cse = bool(np.any(step.params["prevent_cse"]))
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=step.params["policy"])(operands)


def _every_branch(items: Items, step: Step, index: Value, operands: Sequence[Operand]) -> Any:
    """As under ``vmap``, all branches run. Each sees only its own items."""
    if step.origin[0].effects:
        raise NoRule("its branch depends on the item, and has effects or collectives")
    layouts = [layout_for(items, node.shape) for node in step.outputs]
    results: list[Any] = [np.zeros((), node.dtype) for node in step.outputs]
    for number, branch in enumerate(step.params["branches"]):
        inner = items.only(index.data == number)
        own = [
            Value(masked(inner, x.layout, x.data), x.layout) if form_of(x) else x for x in operands
        ]
        found = in_forms(inner, run(inner, branch, own), layouts)
        results = [masked(inner, x.layout, x.data, y) for x, y in zip(found, results, strict=True)]
    return list(map(Value, results, layouts))


@rule("cond", always=True)
@unless_shared
def _cond(items: Items, step: Step, index: Operand, *operands: Operand) -> Any:
    branches = step.params["branches"]
    if isinstance(index, Value):
        return _every_branch(items, step, index, operands)
    found = zip(*(_forms_of(items, branch, operands) for branch in branches), strict=True)
    forms = [next(filter(None, each), None) for each in found]

    def call(branch: Any) -> Callable[[], Any]:
        inner = items.inner()
        return lambda: in_forms(inner, run(inner, branch, operands), forms)

    if (platforms := step.params.get("branches_platforms")) is not None:
        pairs = zip(platforms, branches, strict=True)
        by_name = {name: call(branch) for names, branch in pairs for name in names or ["default"]}
        return lax.platform_dependent(**by_name)
    return lax.switch(index, list(map(call, branches)))


def _steady(items: Items, body: Any, before: Any, carry: Any, after: Any = ()) -> list[Operand]:
    """The first carry, in the forms that it keeps: a shared value may become one for each item."""
    while None in (forms := list(map(form_of, carry))):
        found = _forms_of(items, body, [*before, *carry, *after])
        if (new := [old or form for old, form in zip(forms, found, strict=False)]) == forms:
            break
        carry = in_forms(items, carry, new)
    return list(carry)


def _unless_ended(running: Items, new: Sequence[Value], old: Sequence[Value]) -> list[Operand]:
    """The carry after a step in which only some items took part."""
    pairs = zip(new, old, strict=True)
    return [Value(masked(running, a.layout, a.data, b.data), a.layout) for a, b in pairs]


def _steps_first(x: Operand) -> Any:
    """An operand of a scan, with its first axis before the rows, and the layout of one step."""
    if not isinstance(x, Value):
        return x
    layout = x.layout.moved(x.shape[1:], range(-1, len(x.shape) - 1))
    return Value(jnp.swapaxes(x.data, 0, 1), layout)


def _steps_second(x: Operand, length: Any) -> Any:
    if not isinstance(x, Value):
        return x
    layout = x.layout.moved((length, *x.shape), range(1, len(x.shape) + 1))
    return Value(jnp.swapaxes(x.data, 0, 1), layout)


@rule("scan", always=True)
@unless_shared
def _scan(items: Items, step: Step, *operands: Operand) -> Any:
    body, length = step.params["jaxpr"], step.params["length"]
    first, count = compat.scan_counts(dict(step.params))
    constants, rest = operands[:first], list(operands[first:])
    carry, xs = rest[:count], rest[count:]
    steps: Any = length
    if recurs := isinstance(length, Size):
        # A recurrence along a varying axis. Each item takes part until it ends.
        if step.origin[0].effects:
            raise NoRule("it runs along a varying axis, and has effects or collectives")
        steps, xs = items.bound(length), [stacked(items, x) for x in xs]
        carry = [x if varying_axes(x.shape) else stacked(items, x) for x in carry]
    xs = list(map(_steps_first, xs))
    one_step = jax.tree.map(lambda a: jnp.zeros_like(a, shape=a.shape[1:]), xs)
    carry = _steady(items, body, constants, carry, one_step)
    forms = list(map(form_of, carry))

    def scanned(carry: list[Operand], inputs: Any) -> Any:
        inner = items.only(inputs[0] < items.size(length)) if recurs else items.inner()
        results = run(inner, body, [*constants, *carry, *inputs[1]])
        new, ys = in_forms(inner, results[:count], forms), results[count:]
        if not recurs:
            return new, ys
        return _unless_ended(inner, new, carry), [stacked(inner, y) for y in ys]

    options = {name: step.params[name] for name in ("reverse", "unroll")}
    carry, ys = lax.scan(scanned, carry, (jnp.arange(steps), xs), **options)
    return [*carry, *(_steps_second(y, length) for y in ys)]


@rule("while", always=True)
@unless_shared
def _while(items: Items, step: Step, *operands: Operand) -> Any:
    test, body = step.params["cond_jaxpr"], step.params["body_jaxpr"]
    i, j = step.params["cond_nconsts"], step.params["cond_nconsts"] + step.params["body_nconsts"]
    carry = _steady(items, body, operands[i:j], operands[j:])
    # If the test depends on the item, the loop goes on until it has ended for all of them.
    if differs := _forms_of(items, test, [*operands[:i], *carry]) != [None]:
        if step.origin[0].effects:
            raise NoRule("it has effects or collectives, and its length depends on the item")
        if not varies(step):
            return without_varying_axes(items, step, *operands)
        carry = in_forms(items, carry, [form_of(x) or Layout(x.shape) for x in carry])
    forms = list(map(form_of, carry))

    def goes_on(carry: list[Operand]) -> Any:
        (answer,) = run(items.inner(), test, [*operands[:i], *carry])
        return answer.data & items.valid if differs else answer

    def advance(state: tuple[Any, list[Operand]]) -> tuple[Any, list[Operand]]:
        inner = items.only(state[0]) if differs else items.inner()
        new = in_forms(inner, run(inner, body, [*operands[i:j], *state[1]]), forms)
        new = _unless_ended(inner, new, state[1]) if differs else new
        return goes_on(new), new

    return lax.while_loop(lambda state: jnp.any(state[0]), advance, (goes_on(carry), carry))[1]
