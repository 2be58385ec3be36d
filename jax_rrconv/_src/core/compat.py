"""All that depends on a version of JAX, or on parts of it that are not public.

Each entry says when it can go. ``ctx`` is the context of a lowering rule.
"""

import contextlib
import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax._src import checkify, config
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir, partial_eval

# On a CPU, a maximum that XLA fuses into a reduction ignores NaN. This can go once JAX 0.12.1 is
# the oldest that is supported.
MAXIMUM_DROPS_NAN = jax.__version_info__ < (0, 12, 1)
# On a CPU, threads race in a sum over a broadcast axis, and the result is wrong. The cotangent of
# ``(y * shared).sum()`` is such a broadcast. This can go once JAX 0.12.1 is the oldest.
SUMS_OF_BROADCASTS_RACE = jax.__version_info__ < (0, 12, 1)
# The CPU backend crashes on some sums of products from seven axes up (jax-ml/jax#39257). This can
# go once JAX 0.11.1 is the oldest.
MANY_AXES_CRASH = jax.__version_info__ < (0, 11, 1)

_WIDE_TYPES = ("float64", "int64", "uint64", "complex128")


def register_dce_rule(
    primitive: Primitive, rule: Callable[[list[bool], JaxprEqn], tuple[list[bool], JaxprEqn | None]]
) -> None:
    """Since JAX 0.12.1 a rule also gets the live inputs. This can go once that is the oldest."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def register_nan_check(primitive: Primitive) -> None:
    """For ``checkify.nan_checks``. This can go when JAX has a public way."""
    checkify.error_checks[primitive] = functools.partial(checkify.nan_error_check, primitive)


def with_equations(program: Any, eqns: list[JaxprEqn]) -> Any:
    """This can go once the oldest JAX has one class for closed and open jaxprs."""
    if isinstance(program, Jaxpr):
        return program.replace(eqns=eqns)
    return program.replace(jaxpr=program.jaxpr.replace(eqns=eqns))


def map_jaxprs(
    function: Callable[[Any], Any], value: Any, wrap: Callable[[Any], Any] = lambda code: code
) -> Any:
    """An equation's parameters, with ``function`` applied to each jaxpr. Itself if none changes.

    Jaxprs lie in tuples, in the objects of ``hijax`` primitives and in the functions that those
    have traced. Such a primitive may run Python code in their place, which ``wrap`` gets. This can
    go when JAX has such a map.
    """
    inside = functools.partial(map_jaxprs, function, wrap=wrap)
    if isinstance(value, Jaxpr | jax.extend.core.ClosedJaxpr):  # type: ignore[attr-defined]
        return function(value)
    if isinstance(value, tuple):
        entries = tuple(map(inside, value))
        is_same = all(map(operator.is_, entries, value))
        return value if is_same else getattr(value, "_make", tuple)(entries)
    if type(value) is dict:
        old = tuple(value.values())
        return value if (new := inside(old)) is old else dict(zip(value, new, strict=True))
    if isinstance(value, jax.stages.Traced):
        if (params := inside(value._params)) is not value._params:
            value = copy.copy(value)
            value._params, value._lojax = params, None
            with contextlib.suppress(AttributeError):  # a cache that older versions lack
                value._closure_converted = None
    elif hasattr(value, "in_avals_flat") and (params := inside(value.params)) is not value.params:
        value, expand = copy.copy(value), wrap(value.expand)
        vars(value).update(params, params=params, expand=expand)
    return value


def keeping_types(avals: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """Values that were traced under ``jax.enable_x64`` reach our rules after it has ended.

    This can go when an equation's context holds that setting.
    """
    is_wide = any(getattr(aval, "dtype", None) in _WIDE_TYPES for aval in avals)
    return jax.enable_x64(is_wide or jax.config.jax_enable_x64)


def is_moved_to_host(ctx: Any) -> bool:
    """From another platform, by ``compute_on``. This can go when JAX has a public way to ask."""
    is_on_host = config.compute_on_context_manager.value == "device_host"
    return is_on_host and tuple(ctx.module_context.platforms) != ("cpu",)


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


def inner_jaxprs(eqn: JaxprEqn) -> list[Jaxpr]:
    found = []

    def collect(jaxpr: Jaxpr) -> Jaxpr:
        found.append(jaxpr)
        return jaxpr

    map_jaxprs(collect, eqn.params)
    return found


def opened(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr and its constants. This can go once the oldest JAX has one class for both kinds."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def name_and_params(eqn: JaxprEqn) -> tuple[str, dict[str, Any]]:
    """A checkpoint has the same with ``jax_remat3`` as without. This can go with that option."""
    inner: Any = eqn.params.get("_prim")
    if type(inner).__name__ == "RematTraced":
        return "remat2", inner.params
    return eqn.primitive.name, eqn.params


def expansion(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """A ``hijax`` primitive of ``jax.numpy`` in ordinary ones, without its derivative rule.

    This can go when JAX has a public way.
    """
    inner: Any = eqn.params.get("_prim")
    return inner.expand if type(inner).__module__.startswith("jax._src.numpy") else None


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many operands are constants, and how many are carried.

    This can go once JAX 0.12.1 is the oldest.
    """
    if "num_carry" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)
