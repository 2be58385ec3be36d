"""The one way in which a primitive of ours is made known to JAX.

Lowering, `explain` and the checkpoint policy find the primitives here, and keep no list of them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, xla

from jax_rrconv._src.core import compat
from jax_rrconv._src.core.spec import Arrays, Direction

# From a call's ``op`` and its operands by role to its results.
Expansion = Callable[[Any, Arrays], list[jax.Array]]
Rule = Callable[..., Any]
# For each operand, the axis that vmap maps, if any.
Dims = Sequence[int | None]

_OPERATIONS: list["Operation"] = []


def _in_own_types(rule: Rule, *arrays: Any, op: Any) -> Any:
    with compat.keeping_types(jax.tree.leaves(arrays)):
        return rule(*arrays, op=op)


class Operation(Primitive):
    """A primitive with a list of results, and one parameter ``op`` that describes the call.

    A subclass is a kind of operation, whose primitives share their shapes and their batching.
    """

    multiple_results = True
    # The call in terms of simpler ones, for wherever no kernel takes it whole.
    expand: Expansion | None = None

    def __init__(self, name: str, direction: Direction) -> None:
        super().__init__(f"rrconv_{name}")
        self.direction = direction
        self.def_impl(partial(xla.apply_primitive, self))
        self.def_abstract_eval(self.result_types)
        batching.fancy_primitive_batchers[self] = self._batch_if_mapped
        compat.register_nan_check(self)
        _OPERATIONS.append(self)

    @classmethod
    def every(cls) -> list[Self]:
        return [operation for operation in _OPERATIONS if isinstance(operation, cls)]

    def define(
        self, jvp: Rule, transpose: Rule | None = None, expand: Expansion | None = None
    ) -> None:
        """These rules bind other primitives, and so come once all exist."""
        self.expand = expand
        ad.primitive_jvps[self] = partial(_in_own_types, jvp)
        if transpose is not None:
            ad.primitive_transposes[self] = partial(_in_own_types, transpose)

    def expanded(self, op: Any, arrays: Arrays) -> list[jax.Array]:
        assert self.expand is not None
        return self.expand(op, arrays)

    def result_types(self, *avals: Any, op: Any) -> list[Any]:
        raise NotImplementedError

    def batch(self, size: Any, args: Sequence[Any], dims: Dims, op: Any) -> list[jax.Array]:
        """Some operand is mapped over an axis of this size. Each result has that axis first."""
        raise NotImplementedError

    def _batch_if_mapped(self, axis: Any, args: Sequence[Any], dims: Dims, *, op: Any) -> Any:
        is_mapped = any(dim is not None for dim in dims)
        results = self.batch(axis.size, args, dims, op) if is_mapped else self.bind(*args, op=op)
        return results, [0 if is_mapped else None] * len(results)
