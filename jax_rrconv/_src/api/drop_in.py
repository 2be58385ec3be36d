"""`jax.lax.conv_general_dilated` on our kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import primitives
from jax.typing import DTypeLike

from jax_rrconv._src.arguments.conv import float_values, parse_conv
from jax_rrconv._src.arguments.public import compiled_when_eager
from jax_rrconv._src.backends import native
from jax_rrconv._src.core.marks import convolution_axes_at_risk, unsplit
from jax_rrconv._src.core.symbolic import is_exported_dimension
from jax_rrconv._src.core.window import Window
from jax_rrconv._src.lowering.plan import calls_in, plan

lax_conv = lax.conv_general_dilated  # a user may put the drop-in in its place


def _on_mesh(traced: Any) -> Callable[..., jax.Array]:
    """``lax``'s call, with none of the spatial axes split that XLA would get wrong."""
    (options,) = (
        eqn.params for eqn in traced.eqns if eqn.primitive is primitives.conv_general_dilated_p
    )
    ins, taps, outs = (spec[2:] for spec in options["dimension_numbers"])
    (x, kernel), (y,) = traced.in_avals, traced.out_avals
    window = Window(
        tuple(x.shape[axis] for axis in ins), tuple(kernel.shape[axis] for axis in taps),
        options["window_strides"], options["rhs_dilation"], options["padding"],
    )  # fmt: skip
    axes = convolution_axes_at_risk(window, [x, kernel])
    axes |= {axis for axis, step in enumerate(options["lhs_dilation"]) if step > 1}

    def call(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        lhs = unsplit(lhs, (ins[axis] for axis in sorted(axes)))
        y = lax_conv(lhs, unsplit(rhs, taps), **options | {"out_sharding": None})
        return unsplit(y, (outs[axis] for axis in sorted(axes)))

    return _with_auto_axes(call, y)


def _with_auto_axes(call: Callable[..., jax.Array], result: Any) -> Callable[..., jax.Array]:
    axes = result.sharding.mesh.explicit_axes
    return jax.sharding.auto_axes(call, axes=axes, out_sharding=result.sharding) if axes else call


@compiled_when_eager("lhs", "rhs")
def conv_general_dilated(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """``jax.lax.conv_general_dilated``, with its arguments, results and errors.

    A call that `grouped_conv` or `region_conv_transpose` would run on a native kernel runs there,
    and a patch embedding may become a matrix product. Every other call is ``lax``'s own: wide
    groups, strides together with ``lhs_dilation``, batch groups, integer and complex types, a wider
    result type, and every call on a device without native kernels. The device counts when the
    program is lowered, not when it is traced.
    `accelerate` applies this to any model. One of Flax can also name it::

        nnx.Conv(..., conv_general_dilated=rr.conv_general_dilated)

    `explain` lists the calls that are taken.
    """
    theirs = partial(
        lax_conv,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    traced = jax.make_jaxpr(theirs)(lhs, rhs)
    wanted = traced.out_avals[0]
    has_mesh = any(not aval.sharding.mesh.empty for aval in (*traced.in_avals, wanted))
    handed_back = _on_mesh(traced) if has_mesh else theirs
    is_transposed = lhs_dilation is not None and any(step != 1 for step in lhs_dilation)
    same_type = wanted.dtype == jax.typeof(lhs).dtype == jax.typeof(rhs).dtype
    has_both_strides = is_transposed and any(step != 1 for step in window_strides)
    if any(jax.export.is_symbolic_dim(n) and not is_exported_dimension(n) for n in wanted.shape):
        return theirs(lhs, rhs)  # per_item puts it on our kernels, with labels
    if has_both_strides or batch_group_count != 1 or wanted.weak_type or not same_type:
        return handed_back(lhs, rhs)

    def ours(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        numbers = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
        strides = lhs_dilation if lhs_dilation is not None and is_transposed else window_strides
        conv = parse_conv(
            float_values(lhs, rhs, None, None), None, strides, padding, "zeros", rhs_dilation,
            feature_group_count, numbers, precision, None,
            transpose_kernel=False if is_transposed else None,
        )  # fmt: skip
        return conv.with_spec(replaces_lax=True).run()

    call = _with_auto_axes(ours, wanted)
    try:
        jaxpr = jax.make_jaxpr(call)(lhs, rhs).jaxpr
    except (TypeError, ValueError):  # valid for lax, but outside grouped_conv's contract
        return handed_back(lhs, rhs)
    # The platform is not known yet. If any may run a kernel, the lowering chooses.
    devices = map(native.find_device, native.NATIVE_PLATFORMS)
    offers = (plan(next(calls_in(jaxpr, device))).offers[0] for device in devices)
    if any(offer.family or offer.expand or offer.is_fallback for offer in offers):
        return call(lhs, rhs)
    # A mesh that is only given to jit does not show in the types.
    may_be_split = 0 not in wanted.shape and jax.device_count() > 1
    return (_on_mesh(traced) if may_be_split else handed_back)(lhs, rhs)
