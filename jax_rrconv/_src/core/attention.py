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


def _bind(primitive: Primitive, *arguments: Any, to_keys: bool = False) -> jax.Array:
    *arrays, precision, dtype = arguments
    return primitive.bind(*vary_alike(arrays), precision=precision, dtype=dtype, to_keys=to_keys)


# Both take two arrays, the labels of queries and of keys, a precision and the result's type. With
# ``to_keys`` a mix sums over the queries. XLA would store the transpose of the masked weights.
scores, mix = partial(_bind, scores_p), partial(_bind, mix_p)


def _matches(query_labels: jax.Array, key_labels: jax.Array) -> jax.Array:
    queries = query_labels[..., :, None]
    return (queries == key_labels[..., None, :]) & (queries >= 0)


def _product(a: jax.Array, b: jax.Array, transposes_a: bool, **options: Any) -> jax.Array:
    return jnp.einsum("...ji,...jk" if transposes_a else "...ij,...jk", a, b, **options)


def _scores(
    queries: Any, keys: Any, *labels: Any, precision: Any, dtype: Any, **_: Any
) -> jax.Array:
    products = jnp.matmul(queries, keys.mT, precision=precision, preferred_element_type=dtype)
    return jnp.where(_matches(*labels)[..., None, :, :], products, 0)


def _mix(
    weights: Any, values: Any, *labels: Any, precision: Any, dtype: Any, to_keys: bool
) -> jax.Array:
    """Values that are not finite stay out of the product, and make NaN of their own region."""
    matches, is_finite = _matches(*labels), jnp.isfinite(values)
    weights, values = (
        jnp.where(matches[..., None, :, :], weights, 0),
        jnp.where(is_finite, values, 0),
    )
    sums = _product(weights, values, to_keys, precision=precision, preferred_element_type=dtype)
    is_spoiler = (~is_finite.all(-1)).mT.astype(values.dtype)
    spoilers = _product(matches.astype(values.dtype), is_spoiler, to_keys)
    return jnp.where(spoilers.mT[..., None] > 0, jnp.nan, sums)


def _transpose(
    primitive: Primitive,
    cotangent: Any,
    a: Any,
    b: Any,
    *labels: Any,
    precision: Any,
    to_keys: bool,
    **_: Any,
) -> list[Any]:
    cotangent, is_first = ad.instantiate_zeros(cotangent), ad.is_undefined_primal(a)
    rest = *labels, precision, (a if is_first else b).aval.dtype
    if primitive is scores_p:
        gradient = mix(cotangent, b if is_first else a, *rest, to_keys=not is_first)
    elif is_first:
        gradient = scores(*((b, cotangent) if to_keys else (cotangent, b)), *rest)
    else:
        gradient = mix(a, cotangent, *rest, to_keys=not to_keys)
    return [gradient, None, None, None] if is_first else [None, gradient, None, None]


def _batch(primitive: Primitive, axis: Any, args: list[Any], dims: list[Any], **params: Any) -> Any:
    if all(dim is None for dim in dims):
        return primitive.bind(*args, **params), None
    pairs = zip(args, dims, strict=True)
    front = (batching.bdim_at_front(a, dim, axis.size, axis.explicit_mesh_axis) for a, dim in pairs)
    return primitive.bind(*front, **params), 0


def _register(primitive: Primitive, definition: Callable[..., jax.Array], last_axis: int) -> None:
    def result_type(a: Any, b: Any, *_: Any, precision: Any, dtype: Any, to_keys: bool) -> Any:
        shape = *a.shape[:-2], a.shape[-1 if to_keys else -2], b.shape[last_axis]
        return a.update(shape=shape, dtype=dtype, weak_type=False)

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
