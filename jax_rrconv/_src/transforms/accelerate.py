"""Puts the drop-in in the place of every convolution that a function traces."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxpr_as_fun, primitives

from jax_rrconv._src.api.drop_in import conv_general_dilated
from jax_rrconv._src.core.compat import keeping_types, map_jaxprs, with_equations
from jax_rrconv._src.core.operation import Operation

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
        avals = [var.aval for var in eqn.invars]
        with eqn.ctx.manager, jax.disable_jit(False), keeping_types(avals):
            (call,) = jax.make_jaxpr(_drop_in(**eqn.params))(*avals).eqns
        return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)
    params = map_jaxprs(_rewrite, eqn.params, accelerate)
    return eqn if params is eqn.params else eqn.replace(params=params)


def _rewrite(jaxpr: Any) -> Any:
    """Itself if it has no convolution."""
    if jaxpr not in _rewritten:
        eqns = [_rewrite_equation(eqn) for eqn in jaxpr.eqns]
        is_same = all(a is b for a, b in zip(eqns, jaxpr.eqns, strict=True))
        _rewritten[jaxpr] = None if is_same else with_equations(jaxpr, eqns)
    return _rewritten[jaxpr] or jaxpr


def accelerate(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """``fn``, with `conv_general_dilated` in the place of each ``lax`` convolution that it traces.

    That reaches into ``jit``, ``scan``, ``cond``, ``checkpoint``, ``shard_map`` and solvers, and so
    into the layers of any library. Nothing is patched. Arguments and results need not be arrays.
    As under ``jit``, ``fn`` must not change its arguments or branch on an array's values.

    Differentiate the result, as in ``jax.grad(rr.accelerate(loss))``: a gradient that was taken
    inside is already made of ``lax``'s convolutions, not all of which we take. Those in a custom
    derivative rule stay ``lax``'s too.
    """

    @functools.wraps(fn, updated=())
    def accelerated(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        results: list[Any] = []

        def arrays_of_result() -> list[jax.Array]:
            # As under jit, containers are made anew, so that they belong to this trace.
            own_args, own_kwargs = jax.tree.map(lambda leaf: leaf, (args, kwargs))
            leaves, tree = jax.tree.flatten(fn(*own_args, **own_kwargs))
            results[:] = tree, [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
            return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

        jaxpr = _rewrite(jax.make_jaxpr(arrays_of_result)())
        variables = (var for eqn in jaxpr.eqns for var in (*eqn.invars, *eqn.outvars))
        with keeping_types([*jaxpr.out_avals, *(var.aval for var in variables)]):
            arrays = iter([jnp.asarray(result) for result in jaxpr_as_fun(jaxpr)()])
        tree, leaves = results
        return jax.tree.unflatten(tree, [next(arrays) if leaf is None else leaf for leaf in leaves])

    return accelerated


def convolutions_saveable(primitive: Any, *_: Any, **__: Any) -> bool:
    """A policy for ``jax.checkpoint`` that saves the results of convolutions, ours and ``lax``'s.

    JAX's ``dots_saveable`` knows only ``lax``'s. Join the two with ``save_from_both_policies``.
    """
    is_ours = isinstance(primitive, Operation) and primitive.is_saveable
    return is_ours or primitive is primitives.conv_general_dilated_p
