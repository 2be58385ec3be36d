"""The primitives, with their shape, batching and dead-code rules.

Convolution is bilinear, so `forward_p`, `input_grad_p` and `kernel_grad_p` transpose into each
other and give derivatives of every order. Two more exist for speed alone. `tangent_p` is the
whole tangent of a forward call, kept in one piece so that its transpose, `backward_p`, can be one
kernel that reads the cotangent once. `derivatives` defines both in terms of the first three.

The options of a call, such as a pool, normalisation or a maximum, are part of its `Op`. The module
of each option defines the rules for calls that have it.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.sharding import NamedSharding, PartitionSpec

from jax_rrconv._src.core.compat import register_dce_rule
from jax_rrconv._src.core.operation import Dims, Operation
from jax_rrconv._src.core.padding import Border
from jax_rrconv._src.core.spec import Arrays, Direction, Op, Spec


class Convolution(Operation):
    """Its ``op`` is an `Op`. It drops unused results, where a kernel can omit them."""

    def __init__(self, name: str, direction: Direction) -> None:
        super().__init__(name, direction)
        register_dce_rule(self, _drop_unused_results)

    def result_types(self, *avals: Any, op: Op) -> list[Any]:
        arrays = dict(zip(op.operands, avals, strict=True))
        mesh = next(
            (a.sharding.mesh for a in avals if not a.sharding.mesh.empty), avals[0].sharding.mesh
        )
        values = arrays["x" if "x" in arrays else "dy"]
        sharding = NamedSharding(mesh, PartitionSpec())
        return [
            values.update(
                shape=shape, dtype=op.result_dtype(role, arrays), weak_type=False, sharding=sharding
            )
            for role, shape in op.result_shapes(arrays).items()
        ]

    def batch(self, size: Any, args: Sequence[Any], dims: Dims, op: Op) -> list[jax.Array]:
        arrays = {
            role: jnp.expand_dims(array, 0) if dim is None else jnp.moveaxis(array, dim, 0)
            for role, array, dim in zip(op.operands, args, dims, strict=True)
        }
        kept = None if op.kept is None else (True, *op.kept)
        return bind(self, op.spec, arrays, op.results, kept)


def _drop_unused_results(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    if not any(used):
        return [False] * len(eqn.invars), None
    op = eqn.params["op"]
    wanted = {role for role, is_used in zip(op.results, used, strict=True) if is_used}
    # No kernel gives sums, winners or factors without y. One that gives dz needs it for the rest.
    wanted |= {"y", "dz"}
    live = [i for i, role in enumerate(op.results) if role in wanted]
    op = dataclasses.replace(op, results=tuple(op.results[i] for i in live))
    return [True] * len(eqn.invars), eqn.replace(
        outvars=[eqn.outvars[i] for i in live], params={"op": op}
    )


forward_p = Convolution("forward", "forward")
input_grad_p = Convolution("input_grad", "input_grad")
kernel_grad_p = Convolution("kernel_grad", "kernel_grad")
tangent_p = Convolution("tangent", "tangent")
backward_p = Convolution("backward", "backward")


def is_plain(primitive: Operation, op: Op) -> bool:
    """Whether the call is one sum of products, with at most an epilogue on a forward call."""
    return primitive.expansion(op) is None and not op.spec.maximum and "scale" not in op.operands


def vary_alike(arrays: list[jax.Array]) -> list[jax.Array]:
    """Under shard_map all operands of a primitive must vary over the same mesh axes.

    The cast transposes to the psum that the gradient of a replicated operand needs.
    """
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(frozenset().union(*varying) - axes) for axes in varying]
    return [
        lax.pcast(array, axes, to="varying") if axes else array
        for array, axes in zip(arrays, missing, strict=True)
    ]


def bind_by_role(primitive: Primitive, op: Any, arrays: Arrays) -> list[jax.Array]:
    """For any kind of operation. The ``operands`` of ``op`` become the roles of the arrays."""
    op = dataclasses.replace(op, operands=tuple(arrays))
    return primitive.bind(*vary_alike(list(arrays.values())), op=op)


def bind(
    primitive: Primitive,
    spec: Spec,
    arrays: Arrays,
    results: tuple[str, ...],
    kept: tuple[bool, ...] | None = None,
) -> list[jax.Array]:
    op = Op(spec, tuple(arrays), results, kept)
    return (bind_with_border if any(spec.mesh_axes) else bind_by_role)(primitive, op, arrays)


def bind_with_border(
    primitive: Primitive, op: Op, arrays: Arrays, gathers: bool = False
) -> list[jax.Array]:
    """The call, on inputs to which their copies and halos have been joined.

    ``gathers`` is faster, but only for a call that is neither differentiated nor split afterwards.
    """
    border = Border(op.spec.window, op.spec.mesh_axes)
    spec = dataclasses.replace(op.spec, window=border.remaining, mesh_axes=())
    fill = partial(border.fill, first_axis=len(spec.batch_shape(arrays)))
    filled = {
        role: fill(a, gathers=gathers) if role in ("x", "regions") else a
        for role, a in arrays.items()
    }
    results = bind(primitive, spec, filled, op.results, op.kept)
    if "dx" in op.results:
        # The gradient of each copy goes back to where the copy came from.
        i, shape = op.results.index("dx"), op.result_shapes(arrays)["dx"]
        unfilled = jax.typeof(results[i]).update(shape=shape)
        (results[i],) = jax.linear_transpose(fill, unfilled)(results[i])
    return results
