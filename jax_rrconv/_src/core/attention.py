"""The two matrix products of attention, between positions that have the same label.

Masking the scores is not enough to keep regions apart: the second product would multiply another
region's NaN by zero, and so would the gradients of both. These two primitives transpose into each
other, so one guard serves derivatives of every order.

Arrays are ``(*batch, heads, positions, features or positions)``, and labels
``(*batch, positions)``. A negative label matches nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_rrconv._src.core.primitives import vary_alike

scores_p, mix_p = Primitive("rrconv_scores"), Primitive("rrconv_mix")


def _bind(primitive: Primitive, *arguments: Any) -> jax.Array:
    *arrays, precision, dtype = arguments
    return primitive.bind(*vary_alike(arrays), precision=precision, dtype=dtype)


# Both take two arrays, the labels of queries and of keys, a precision and the result's type.
scores, mix = partial(_bind, scores_p), partial(_bind, mix_p)


def _matches(query_labels: jax.Array, key_labels: jax.Array) -> jax.Array:
    queries = query_labels[..., None, :, None]
    return (queries == key_labels[..., None, None, :]) & (queries >= 0)


def _scores(queries: Any, keys: Any, *labels: Any, precision: Any, dtype: Any) -> jax.Array:
    products = jnp.matmul(queries, keys.mT, precision=precision, preferred_element_type=dtype)
    return jnp.where(_matches(*labels), products, 0)


def _mix(weights: Any, values: Any, *labels: Any, precision: Any, dtype: Any) -> jax.Array:
    """Values that are not finite stay out of the product, and make NaN of their own region."""
    matches, is_finite = _matches(*labels), jnp.isfinite(values)
    weights, values = jnp.where(matches, weights, 0), jnp.where(is_finite, values, 0)
    sums = jnp.matmul(weights, values, precision=precision, preferred_element_type=dtype)
    is_spoiled = (matches & ~is_finite.all(-1)[..., None, :]).any(-1, keepdims=True)
    return jnp.where(is_spoiled, jnp.nan, sums)


def _transpose(
    primitive: Primitive, cotangent: Any, a: Any, b: Any, *labels: Any, precision: Any, dtype: Any
) -> list[Any]:
    cotangent = ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(a):
        other = mix if primitive is scores_p else scores
        return [other(cotangent, b, *labels, precision, a.aval.dtype), None, None, None]
    weights, values = (cotangent, a) if primitive is scores_p else (a, cotangent)
    return [None, mix(weights.mT, values, *labels[::-1], precision, b.aval.dtype), None, None]


def _batch(primitive: Primitive, axis: Any, args: list[Any], dims: list[Any], **params: Any) -> Any:
    if all(dim is None for dim in dims):
        return primitive.bind(*args, **params), None
    pairs = zip(args, dims, strict=True)
    front = (batching.bdim_at_front(a, dim, axis.size, axis.explicit_mesh_axis) for a, dim in pairs)
    return primitive.bind(*front, **params), 0


def _register(primitive: Primitive, definition: Callable[..., jax.Array], last_axis: int) -> None:
    def result_type(a: Any, b: Any, *_: Any, precision: Any, dtype: Any) -> Any:
        return a.update(shape=(*a.shape[:-1], b.shape[last_axis]), dtype=dtype, weak_type=False)

    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(result_type)
    ad.defjvp(
        primitive,
        lambda tangent, _, *rest, **params: primitive.bind(tangent, *rest, **params),
        lambda tangent, a, _, *rest, **params: primitive.bind(a, tangent, *rest, **params),
        None,
        None,
    )
    ad.primitive_transposes[primitive] = partial(_transpose, primitive)
    batching.fancy_primitive_batchers[primitive] = partial(_batch, primitive)
    mlir.register_lowering(primitive, mlir.lower_fun(definition, multiple_results=False))


_register(scores_p, _scores, last_axis=-2)
_register(mix_p, _mix, last_axis=-1)
