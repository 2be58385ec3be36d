"""What all our primitives tell JAX's transformations, beside the rules that each has of its own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_rrconv._src.core import (  # noqa: F401 (all but compat register derivatives)
    compat,
    normalize_derivatives,
    pool_derivatives,
    region_pool,
    transposed,
)
from jax_rrconv._src.core.marks import MARKS
from jax_rrconv._src.core.mixer import DEFINITIONS
from jax_rrconv._src.core.primitives import PRIMITIVES, forward_p, input_grad_p, kernel_grad_p
from jax_rrconv._src.core.spec import Op
from jax_rrconv._src.core.update import update_p

EVERY_CONVOLUTION = (*PRIMITIVES, *DEFINITIONS, update_p)


def _taylor_series(
    primitive: Primitive, primals: Sequence[Any], series: Sequence[Any], *, op: Op
) -> tuple[list[jax.Array], list[list[Any]]]:
    """For ``jet``: the coefficients of a product of two series."""
    if len(primals) > 2 or op.spec.activation is not None:
        raise NotImplementedError("jet takes no labels, bias, residual or activation.")
    left, right = ([primal, *terms] for primal, terms in zip(primals, series, strict=True))
    product = lambda i, j: primitive.bind(left[i], right[j], op=op)[0]
    terms = [sum(product(i, k - i) for i in range(k + 1)) for k in range(1, len(left))]
    return [product(0, 0)], [terms]


def _in_own_types(rule: Callable[..., Any], *arrays: Any, op: Any) -> Any:
    with compat.keeping_types(jax.tree.leaves(arrays)):
        return rule(*arrays, op=op)


for _primitive in EVERY_CONVOLUTION:
    compat.register_nan_check(_primitive)
    for _rules in (ad.primitive_jvps, ad.primitive_transposes):
        if _primitive in _rules:
            _rules[_primitive] = partial(_in_own_types, _rules[_primitive])
for _primitive in (forward_p, input_grad_p, kernel_grad_p):
    jet.jet_rules[_primitive] = partial(_taylor_series, _primitive)
for _primitive in MARKS:
    jet.deflinear(_primitive)
