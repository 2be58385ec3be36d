"""The one way in which a primitive of ours is made known to JAX.

Lowering, `explain` and the checkpoint policy find the primitives here, and keep no list of them.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, xla

from jax_rrconv._src.core import compat
from jax_rrconv._src.core.spec import Arrays, Direction

# From a call's ``op`` and its operands by role to its results.
Expansion = Callable[[Any, Arrays], list[jax.Array]]
# From those and the tangents that are not zero, of which there is one, to results and tangents.
Jvp = Callable[[Any, Arrays, Arrays], tuple[Any, Any]]
# From ``op``, the cotangents, the known operands and the types of the others to their gradients.
Transpose = Callable[[Any, list[jax.Array], Arrays, Mapping[str, Any]], Arrays]
# For each operand, the axis that vmap maps, if any.
Dims = Sequence[int | None]

OPERATIONS: list["Operation"] = []


def zero_tangent(result: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(result).to_tangent_aval())


def mapped_first(size: Any, array: jax.Array, dim: int | None) -> jax.Array:
    """An operand under vmap. If it is not mapped, it gets a first axis of this size."""
    if dim is None:
        return jnp.broadcast_to(array, (size, *array.shape))
    return jnp.moveaxis(array, dim, 0)


def jvp_of(expand: Expansion, op: Any, arrays: Arrays, tangents: Arrays) -> tuple[Any, Any]:
    primals = {role: arrays[role] for role in tangents}
    return jax.jvp(lambda varied: expand(op, {**arrays, **varied}), (primals,), (dict(tangents),))


def transpose_of(
    expand: Expansion,
    op: Any,
    cotangents: list[jax.Array],
    known: Arrays,
    linear: Mapping[str, Any],
) -> Arrays:
    of_linear = lambda varied: expand(op, {**known, **varied})
    return jax.linear_transpose(of_linear, linear)(cotangents)[0]


class _Rules(NamedTuple):
    when: Callable[[Any], Any]
    expand: Expansion | None
    jvp: Jvp | None
    transpose: Transpose | None


class Operation(Primitive):
    """A primitive with a list of results, and one parameter ``op`` that describes the call.

    A subclass is a kind of operation, whose primitives share their shapes and their batching.
    """

    multiple_results = True
    is_saveable = True  # whether `convolutions_saveable` keeps its results

    def __init__(self, name: str, direction: Direction) -> None:
        super().__init__(f"rrconv_{name}")
        self.direction = direction
        self._cases: list[_Rules] = []
        self.def_impl(partial(xla.apply_primitive, self))
        self.def_abstract_eval(self.result_types)
        batching.fancy_primitive_batchers[self] = self._batch_if_mapped
        ad.primitive_jvps[self], ad.primitive_transposes[self] = self._jvp, self._transpose
        compat.register_nan_check(self)
        OPERATIONS.append(self)

    def define(
        self,
        expand: Expansion | None = None,
        jvp: Jvp | None = None,
        transpose: Transpose | None = None,
        when: Callable[[Any], Any] | None = None,
    ) -> None:
        """Gives the rules for calls with an option, or without ``when`` for all the others.

        ``expand`` is the call in terms of simpler ones, for wherever no kernel takes it whole. Its
        derivatives serve unless faster ones are given.
        """
        rules = _Rules(when or (lambda _: True), expand, jvp, transpose)
        self._cases.insert(0 if when else len(self._cases), rules)

    def _rules(self, op: Any) -> _Rules:
        return next(rules for rules in self._cases if rules.when(op))

    def expansion(self, op: Any) -> Expansion | None:
        return self._rules(op).expand

    def expanded(self, op: Any, arrays: Arrays) -> list[jax.Array]:
        if (expand := self.expansion(op)) is None:
            raise NotImplementedError(f"{self} has no such derivative for {op}")
        return expand(op, arrays)

    def result_types(self, *avals: Any, op: Any) -> list[Any]:
        raise NotImplementedError

    def batch(self, size: Any, args: Sequence[Any], dims: Dims, op: Any) -> list[jax.Array]:
        """Some operand is mapped over an axis of this size. Each result has that axis first."""
        raise NotImplementedError

    def batch_expansion(self, args: Sequence[Any], dims: Dims, op: Any) -> list[jax.Array]:
        expanded = lambda *arrays: self.expanded(op, dict(zip(op.operands, arrays, strict=True)))
        return jax.vmap(expanded, tuple(dims))(*args)

    def _batch_if_mapped(self, axis: Any, args: Sequence[Any], dims: Dims, *, op: Any) -> Any:
        is_mapped = any(dim is not None for dim in dims)
        results = self.batch(axis.size, args, dims, op) if is_mapped else self.bind(*args, op=op)
        return results, [0 if is_mapped else None] * len(results)

    def _jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, op: Any) -> Any:
        varied = {
            role: tangent
            for role, tangent in zip(op.operands, tangents, strict=True)
            if not isinstance(tangent, ad.Zero) and jax.typeof(tangent).dtype != jax.dtypes.float0
        }
        with compat.keeping_types(primals):
            if not varied:
                results = self.bind(*primals, op=op)
                return results, list(map(zero_tangent, results))
            rule = self._rules(op).jvp or partial(jvp_of, self.expanded)
            return rule(op, dict(zip(op.operands, primals, strict=True)), varied)

    def _transpose(self, cotangents: Sequence[Any], *args: Any, op: Any) -> list[Any]:
        if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
            return [None] * len(args)
        named = dict(zip(op.operands, args, strict=True))
        linear = {role: a.aval for role, a in named.items() if ad.is_undefined_primal(a)}
        known = {role: a for role, a in named.items() if role not in linear}
        rule = self._rules(op).transpose or partial(transpose_of, self.expanded)
        with compat.keeping_types([*cotangents, *known.values()]):
            gradients = rule(op, [*map(ad.instantiate_zeros, cotangents)], known, linear)
        return [gradients.get(role) if role in linear else None for role in op.operands]
