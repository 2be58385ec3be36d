"""All that depends on a version of JAX, or on parts of it that are not public.

Each entry says when it can go. ``ctx`` is the context of a lowering rule.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir, partial_eval

# On a CPU, a maximum that XLA fuses into a reduction ignores NaN. This can go once JAX 0.12.1 is
# the oldest that is supported.
MAXIMUM_DROPS_NAN = jax.__version_info__ < (0, 12, 1)
# The CPU backend crashes on some sums of products from seven axes up (jax-ml/jax#39257). This can
# go once JAX 0.11.1 is the oldest.
MANY_AXES_CRASH = jax.__version_info__ < (0, 11, 1)


def register_dce_rule(
    primitive: Primitive, rule: Callable[[list[bool], JaxprEqn], tuple[list[bool], JaxprEqn | None]]
) -> None:
    """Since JAX 0.12.1 a rule also gets the live inputs. This can go once that is the oldest."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def is_jaxpr(value: Any) -> bool:
    """Closed or not. This and the next can go once the oldest JAX has one class for both."""
    return isinstance(value, Jaxpr) or isinstance(getattr(value, "jaxpr", None), Jaxpr)


def with_equations(program: Any, eqns: list[JaxprEqn]) -> Any:
    if isinstance(program, Jaxpr):
        return program.replace(eqns=eqns)
    return program.replace(jaxpr=program.jaxpr.replace(eqns=eqns))


def is_exporting(ctx: Any) -> bool:
    """Whether this is ``jax.export``'s lowering. This can go when JAX has a public way to ask."""
    return bool(ctx.module_context.lowering_parameters.for_export)


def will_be_partitioned(ctx: Any) -> bool:
    """Whether XLA will split what is being lowered. Inside shard_map that needs an Auto axis."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.ShardingContext):
        return bool(context.num_devices > 1)
    return hasattr(context, "mesh") and set(context.mesh.axis_names) != set(context.manual_axes)


def can_call_back(ctx: Any) -> bool:
    """Whether it will do so in this process, where ``custom_partitioning`` can reach Python."""
    module = ctx.module_context
    return (
        isinstance(module.axis_context, mlir.ShardingContext)
        and not is_exporting(ctx)
        and module.backend is not None
        and 1 < module.axis_context.num_devices <= module.backend.device_count()
    )


def constrain_to_whole(value: Any, rank: int, axes: tuple[int, ...]) -> list[Any]:
    """Replicates these axes, and leaves the others to propagation.

    This can go when ``with_sharding_constraint`` can do so without knowing the mesh.
    """
    if jax.config.jax_use_shardy_partitioner:
        entries = ", ".join("{}" if axis in axes else "{?}" for axis in range(rank))
        sharding = ir.Attribute.parse(f"#sdy.sharding<mesh<[]>, [{entries}]>")
        return list(sdy.ShardingConstraintOp(value, sharding).results)
    others = ",".join(str(axis) for axis in range(rank) if axis not in axes)
    config = ir.StringAttr.get(f"unspecified_dims=[{others}]")
    call = stablehlo.CustomCallOp([value.type], [value], "Sharding", backend_config=config)
    call.attributes["mhlo.sharding"] = ir.StringAttr.get("{replicated}")
    return list(call.results)


def with_device_assignment(ctx: Any) -> tuple[Any, tuple[Any, ...]]:
    """A context that names devices, and those devices.

    ``custom_partitioning`` wants them, and JAX gives them only to primitives that rule out abstract
    meshes and second meshes in the whole program. It only numbers them, so any will do. This can go
    when it no longer asks.
    """
    module = ctx.module_context
    devices = tuple(module.backend.devices()[: module.axis_context.num_devices])
    context = dataclasses.replace(module.axis_context, device_assignment=devices)
    return ctx.replace(module_context=module.replace(axis_context=context)), devices
