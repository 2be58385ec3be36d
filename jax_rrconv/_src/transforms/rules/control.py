"""Steps that hold programs of their own: loops, branches, checkpoints and custom derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.core import compat
from jax_rrconv._src.transforms.errors import NoRule
from jax_rrconv._src.transforms.interpreter import rule, run, without_varying_axes
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import laid_out, stacked
from jax_rrconv._src.transforms.program import Node, Step, trace, varies
from jax_rrconv._src.transforms.sizes import Size, varying_axes
from jax_rrconv._src.transforms.values import Layout, Operand, Value, masked

Form = Layout | None  # None for a shared array


def _form(x: Operand) -> Form:
    return x.layout if isinstance(x, Value) else None


def _in_forms(items: Items, operands: Sequence[Operand], forms: Sequence[Form]) -> list[Operand]:
    pairs = zip(operands, forms, strict=True)
    return [x if form is None else laid_out(items, x, form) for x, form in pairs]


def _forms_of(items: Items, jaxpr: Any, operands: Sequence[Operand]) -> list[Form]:
    """Those of its results."""
    return list(map(_form, jax.eval_shape(lambda: run(items.inner(), jaxpr, operands))))


def _is_plain(items: Items, step: Step) -> bool:
    """Whether ``vmap`` can take it."""
    return not varies(step) and not _uses_named_axis(items, step.origin[0])


def _uses_named_axis(items: Items, eqn: Any) -> bool:
    if items.axis_name is None:
        return False
    inner = [eqn for jaxpr in compat.inner_jaxprs(eqn) for eqn in jaxpr.eqns]
    return (
        any(getattr(effect, "name", None) == items.axis_name for effect in eqn.effects)
        or any(np.all(getattr(var, "val", 0) == items.stand_in) for var in eqn.invars)
        or any(_uses_named_axis(items, eqn) for eqn in inner)
    )


def _unless_plain(function: Callable[..., Any]) -> Callable[..., Any]:
    def choose(items: Items, step: Step, *operands: Operand) -> Any:
        is_plain = _is_plain(items, step)
        return (without_varying_axes if is_plain else function)(items, step, *operands)

    return choose


@rule("remat2 checkpoint", always=True)
@_unless_plain
def _checkpoint(items: Items, step: Step, *operands: Operand) -> Any:
    body = lambda operands: run(items.inner(), step.params["jaxpr"], operands)
    prevent_cse = bool(np.any(step.params["prevent_cse"]))
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=step.params["policy"])(operands)


@rule("cond", always=True)
@_unless_plain
def _cond(items: Items, step: Step, index: Operand, *operands: Operand) -> Any:
    if isinstance(index, Value):
        raise NoRule("its branch depends on the item; use jnp.where")
    branches = step.params["branches"]
    found = zip(*(_forms_of(items, branch, operands) for branch in branches), strict=True)
    forms = [next(filter(None, each), None) for each in found]

    def call(branch: Any) -> Callable[[], Any]:
        inner = items.inner()
        return lambda: _in_forms(inner, run(inner, branch, operands), forms)

    if (platforms := step.params.get("branches_platforms")) is not None:
        pairs = zip(platforms, branches, strict=True)
        by_name = {name: call(branch) for names, branch in pairs for name in names or ["default"]}
        return lax.platform_dependent(**by_name)
    return lax.switch(index, list(map(call, branches)))


def _steady(items: Items, body: Any, before: Any, carry: Any, after: Any = ()) -> list[Operand]:
    """The first carry, in the forms that it keeps: a shared value may become one for each item."""
    while None in (forms := list(map(_form, carry))):
        found = _forms_of(items, body, [*before, *carry, *after])
        if (new := [old or form for old, form in zip(forms, found, strict=False)]) == forms:
            break
        carry = _in_forms(items, carry, new)
    return list(carry)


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
@_unless_plain
def _scan(items: Items, step: Step, *operands: Operand) -> Any:
    body, length = step.params["jaxpr"], step.params["length"]
    first, count = compat.scan_counts(dict(step.params))
    constants, carry, xs = (
        operands[:first],
        operands[first : first + count],
        operands[first + count :],
    )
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
    forms = list(map(_form, carry))

    def scanned(carry: list[Operand], inputs: Any) -> Any:
        inner = items.only(inputs[0] < items.size(length)) if recurs else items.inner()
        results = run(inner, body, [*constants, *carry, *inputs[1]])
        new, ys = _in_forms(inner, results[:count], forms), results[count:]
        if not recurs:
            return new, ys
        keep = lambda a, b: Value(masked(inner, a.layout, a.data, b.data), a.layout)
        return list(map(keep, new, carry)), [stacked(inner, y) for y in ys]

    options = {name: step.params[name] for name in ("reverse", "unroll")}
    carry, ys = lax.scan(scanned, carry, (jnp.arange(steps), xs), **options)
    return [*carry, *(_steps_second(y, length) for y in ys)]


@rule("while", always=True)
@_unless_plain
def _while(items: Items, step: Step, *operands: Operand) -> Any:
    test, body = step.params["cond_jaxpr"], step.params["body_jaxpr"]
    i, j = step.params["cond_nconsts"], step.params["cond_nconsts"] + step.params["body_nconsts"]
    carry = _steady(items, body, operands[i:j], operands[j:])
    forms = list(map(_form, carry))
    if _forms_of(items, test, [*operands[:i], *carry]) != [None]:
        raise NoRule("its number of steps depends on the item")

    def advance(carry: list[Operand]) -> list[Operand]:
        inner = items.inner()
        return _in_forms(inner, run(inner, body, [*operands[i:j], *carry]), forms)

    return lax.while_loop(
        lambda c: run(items.inner(), test, [*operands[:i], *c])[0], advance, carry
    )


class _Custom:
    """A call with a derivative of its own, which is traced for one item when JAX asks for it.

    That may be after the trace around it has ended, so the items come in as an argument.
    """

    def __init__(self, items: Items, step: Step) -> None:
        self.items, self.step, self.forms = items.inner({}), step, None
        floats = (i for i, node in enumerate(step.inputs) if _is_inexact(node))
        self.varied = [i for i in floats if i >= step.params["num_consts"]]
        self.results = [i for i, node in enumerate(step.outputs) if _is_inexact(node)]

    def of_varied(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        def call(*varied: Any) -> Any:
            given = dict(zip(self.varied, varied, strict=True))
            return self.step.bind(*(given.get(i, x) for i, x in enumerate(inputs)))

        return call

    def run(self, arrays: Any, function: Any, more: list[Node], operands: Any) -> list[Operand]:
        jaxpr = trace(function, [*self.step.inputs, *more])
        return run(self.items.inner(arrays), jaxpr, operands, fuse=False)

    def in_forms(self, arrays: Any, results: list[Operand]) -> list[Operand]:
        """The call and its derivative rule must give the same layouts."""
        self.forms = self.forms or list(map(_form, results))
        return _in_forms(self.items.inner(arrays), results, self.forms)

    def call(self, arrays: Any, operands: Sequence[Operand]) -> list[Operand]:
        jaxpr = self.step.params["call_jaxpr"]
        return self.in_forms(arrays, run(self.items.inner(arrays), jaxpr, operands))

    def jvp(self, primals: Any, tangents: Any) -> Any:
        (arrays, operands), count = primals, len(self.step.inputs)

        def derivative(*inputs: Any) -> Any:
            varied = tuple(inputs[i] for i in self.varied)
            results, slopes = jax.jvp(self.of_varied(inputs[:count]), varied, inputs[count:])
            return *results, *(slopes[i] for i in self.results)

        more = [self.step.inputs[i] for i in self.varied]
        found = self.run(
            arrays, derivative, more, [*operands, *(tangents[1][i] for i in self.varied)]
        )
        results = self.in_forms(arrays, found[: len(self.step.outputs)])
        slopes = jax.tree.map(lambda a: np.zeros(a.shape, jax.dtypes.float0), results)
        forms = [_form(results[i]) for i in self.results]
        given = _in_forms(self.items.inner(arrays), found[len(results) :], forms)
        for i, slope in zip(self.results, given, strict=True):
            slopes[i] = slope
        return results, slopes

    def forward(self, arrays: Any, operands: Sequence[Operand]) -> Any:
        """The rule's own forward pass may give other values than the call."""
        primal = lambda *xs: jax.vjp(self.of_varied(xs), *(xs[i] for i in self.varied))[0]
        return self.in_forms(arrays, self.run(arrays, primal, [], operands)), (arrays, operands)

    def backward(self, kept: Any, cotangents: Any) -> Any:
        (arrays, operands), count = kept, len(self.step.inputs)

        def derivative(*inputs: Any) -> Any:
            pick = lambda *varied: [
                self.of_varied(inputs[:count])(*varied)[i] for i in self.results
            ]
            return jax.vjp(pick, *(inputs[i] for i in self.varied))[1](list(inputs[count:]))

        more = [self.step.outputs[i] for i in self.results]
        found = self.run(
            arrays, derivative, more, [*operands, *(cotangents[i] for i in self.results)]
        )
        items, gradients = self.items.inner(arrays), [None] * count
        for i, gradient in zip(self.varied, found, strict=True):
            if isinstance(operands[i], Value):
                gradients[i] = laid_out(items, gradient, operands[i].layout)
            elif isinstance(gradient, Value):
                gradients[i] = masked(items, gradient.layout, gradient.data).sum(0)
            else:
                gradients[i] = gradient
        return None, tuple(gradients)


def _is_inexact(node: Node) -> bool:
    return jnp.issubdtype(node.dtype, jnp.inexact)


@rule("custom_jvp_call", always=True)
@_unless_plain
def _custom_jvp(items: Items, step: Step, *operands: Operand) -> Any:
    custom = _Custom(items, step)
    call = jax.custom_jvp(custom.call)
    call.defjvp(custom.jvp)
    return call(items.arrays, operands)


@rule("custom_vjp_call", always=True)
@_unless_plain
def _custom_vjp(items: Items, step: Step, *operands: Operand) -> Any:
    custom = _Custom(items, step)
    call = jax.custom_vjp(custom.call)
    call.defvjp(custom.forward, custom.backward)
    return call(items.arrays, operands)
