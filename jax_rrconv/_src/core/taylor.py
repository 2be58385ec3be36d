"""Rules for ``jax.experimental.jet``, which knows ``lax``'s convolution and so must know ours."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.experimental import jet

from jax_rrconv._src.core.marks import MARKS
from jax_rrconv._src.core.operation import Operation
from jax_rrconv._src.core.primitives import forward_p, input_grad_p, is_plain, kernel_grad_p
from jax_rrconv._src.core.spec import Op


def _taylor_series(
    primitive: Operation, primals: Sequence[Any], series: Sequence[Any], *, op: Op
) -> tuple[list[jax.Array], list[list[Any]]]:
    """The coefficients of a product of two series."""
    if len(primals) > 2 or op.spec.activation is not None or not is_plain(primitive, op):
        raise NotImplementedError("jet takes no labels, bias, residual, activation or pool.")
    left, right = ([primal, *terms] for primal, terms in zip(primals, series, strict=True))
    product = lambda i, j: primitive.bind(left[i], right[j], op=op)[0]
    terms = [sum(product(i, k - i) for i in range(k + 1)) for k in range(1, len(left))]
    return [product(0, 0)], [terms]


for _primitive in (forward_p, input_grad_p, kernel_grad_p):
    jet.jet_rules[_primitive] = partial(_taylor_series, _primitive)
for _mark in MARKS:
    jet.deflinear(_mark)
