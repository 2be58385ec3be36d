"""Calls with derivatives of their own."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.transforms.interpreter import rule, run
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import laid_out
from jax_rrconv._src.transforms.program import Node, Step, trace
from jax_rrconv._src.transforms.rules.control import Form, form_of, in_forms, unless_shared
from jax_rrconv._src.transforms.values import Operand, Value, masked


class _Custom:
    """A call with a derivative of its own, which is traced for one item when JAX asks for it.

    That may be after the trace around it has ended, so the items come in as an argument.
    """

    def __init__(self, items: Items, step: Step) -> None:
        self.items, self.step, self.forms = items.inner({}), step, list[Form]()
        floats = (i for i, node in enumerate(step.inputs) if _is_inexact(node))
        self.varied = [i for i in floats if i >= step.params["num_consts"]]
        self.results = [i for i, node in enumerate(step.outputs) if _is_inexact(node)]

    def of_varied(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        def call(*varied: Any) -> Any:
            given = dict(zip(self.varied, varied, strict=True))
            return self.step.bind(*(given.get(i, x) for i, x in enumerate(inputs)))

        return call

    def run(self, arrays: Any, function: Any, more: list[Node], operands: Any) -> list[Operand]:
        with self.step.origin[0].ctx.manager:
            jaxpr = trace(function, [*self.step.inputs, *more])
        return run(self.items.inner(arrays), jaxpr, operands, fuse=False)

    def alike(self, arrays: Any, results: list[Operand]) -> list[Operand]:
        """The call and its derivative rule must give the same layouts."""
        self.forms = self.forms or list(map(form_of, results))
        return in_forms(self.items.inner(arrays), results, self.forms)

    def call(self, arrays: Any, operands: Sequence[Operand]) -> list[Operand]:
        jaxpr = self.step.params["call_jaxpr"]
        return self.alike(arrays, run(self.items.inner(arrays), jaxpr, operands))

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
        results = self.alike(arrays, found[: len(self.step.outputs)])
        slopes = jax.tree.map(lambda a: np.zeros(a.shape, jax.dtypes.float0), results)
        forms = [form_of(results[i]) for i in self.results]
        given = in_forms(self.items.inner(arrays), found[len(results) :], forms)
        for i, slope in zip(self.results, given, strict=True):
            slopes[i] = slope
        return results, slopes

    def forward(self, arrays: Any, operands: Sequence[Operand]) -> Any:
        """The rule's own forward pass may give other values than the call."""
        primal = lambda *xs: jax.vjp(self.of_varied(xs), *(xs[i] for i in self.varied))[0]
        return self.alike(arrays, self.run(arrays, primal, [], operands)), (arrays, operands)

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
        items, gradients = self.items.inner(arrays), list[Any]([None] * count)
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
@unless_shared
def _custom_jvp(items: Items, step: Step, *operands: Operand) -> Any:
    custom = _Custom(items, step)
    call = jax.custom_jvp(custom.call)
    call.defjvp(custom.jvp)
    return call(items.arrays, operands)


@rule("custom_vjp_call", always=True)
@unless_shared
def _custom_vjp(items: Items, step: Step, *operands: Operand) -> Any:
    custom = _Custom(items, step)
    call = jax.custom_vjp(custom.call)
    call.defvjp(custom.forward, custom.backward)
    return call(items.arrays, operands)
