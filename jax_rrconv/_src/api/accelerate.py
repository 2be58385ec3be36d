"""Puts the drop-in in the place of every convolution that a function traces."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import JaxprEqn, jaxpr_as_fun, primitives

from jax_rrconv._src.api.drop_in import conv_general_dilated
from jax_rrconv._src.core.compat import is_jaxpr, with_equations
from jax_rrconv._src.core.mixer import mixer_p
from jax_rrconv._src.core.primitives import (
    forward_p,
    input_grad_p,
    normalized_p,
    pool_p,
    transposed_p,
)

_P = ParamSpec("_P")
_R = TypeVar("_R")

# JAX finds a compiled program by the identity of its jaxpr, so each must be rewritten only once.
# None stands for a jaxpr without convolutions, which would otherwise keep itself alive.
_rewritten: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@functools.lru_cache(maxsize=4096)
def _drop_in(**options: Any) -> Callable[..., jax.Array]:
    return jax.jit(functools.partial(conv_general_dilated, **options))


def _rewrite_equation(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive is primitives.conv_general_dilated_p:
        with eqn.ctx.manager:
            (call,) = jax.make_jaxpr(_drop_in(**eqn.params))(*(v.aval for v in eqn.invars)).eqns
        return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)
    params = {name: _rewrite(value) for name, value in eqn.params.items()}
    is_same = all(params[name] is value for name, value in eqn.params.items())
    return eqn if is_same else eqn.replace(params=params)


def _rewrite(value: Any) -> Any:
    """A parameter of an equation, with its jaxprs rewritten; itself if nothing changes."""
    if type(value) is tuple:  # the branches of a cond
        entries = tuple(map(_rewrite, value))
        return value if all(a is b for a, b in zip(entries, value, strict=True)) else entries
    if not is_jaxpr(value):
        return value
    if value not in _rewritten:
        eqns = [_rewrite_equation(eqn) for eqn in value.eqns]
        is_same = all(a is b for a, b in zip(eqns, value.eqns, strict=True))
        _rewritten[value] = None if is_same else with_equations(value, eqns)
    return _rewritten[value] or value


def accelerate(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """``fn``, with `conv_general_dilated` in the place of each ``lax`` convolution that it traces.

    That reaches into ``jit``, ``scan``, ``cond``, ``checkpoint`` and ``shard_map``, and so into the
    layers of any model library. Nothing is patched, and arguments and results need not be arrays.
    As under ``jit``, ``fn`` must not change its arguments or branch on an array's values.

    Differentiate the result, as in ``jax.grad(rr.accelerate(loss))``: a gradient that was taken
    inside is already made of ``lax``'s convolutions, not all of which we take. Those in a custom
    derivative rule stay ``lax``'s too.
    """

    @functools.wraps(fn, updated=())
    def accelerated(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        results: list[Any] = []

        def arrays_of_result() -> list[jax.Array]:
            leaves, tree = jax.tree.flatten(fn(*args, **kwargs))
            results[:] = tree, [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
            return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

        arrays = iter(jaxpr_as_fun(_rewrite(jax.make_jaxpr(arrays_of_result)()))())
        tree, leaves = results
        return jax.tree.unflatten(tree, [next(arrays) if leaf is None else leaf for leaf in leaves])

    return accelerated


def convolutions_saveable(primitive: Any, *_: Any, **__: Any) -> bool:
    """A policy for ``jax.checkpoint`` that saves the results of convolutions, ours and ``lax``'s.

    JAX's ``dots_saveable`` knows only ``lax``'s. Join the two with ``save_from_both_policies``.
    """
    ours = forward_p, input_grad_p, transposed_p, pool_p, normalized_p, mixer_p
    return primitive in (*ours, primitives.conv_general_dilated_p)
