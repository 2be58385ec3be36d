"""Lists the calls of a traced program as they will be lowered, without lowering it."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters import partial_eval

from jax_rrconv._src.backends import native
from jax_rrconv._src.core.compat import map_jaxprs
from jax_rrconv._src.core.mixer import Mixer
from jax_rrconv._src.core.operation import Operation
from jax_rrconv._src.core.spec import Direction, Op, Shaped
from jax_rrconv._src.core.update import Update, update_p
from jax_rrconv._src.lowering.mixer import plan_mixer
from jax_rrconv._src.lowering.plan import Plan, plan
from jax_rrconv._src.lowering.update import plan_update


class PlannedCall(NamedTuple):
    direction: Direction
    op: Op | Mixer | Update
    arrays: Mapping[str, Shaped]
    plan: Plan


def _calls_of(
    expand: Any, op: Any, arrays: Mapping[str, Shaped], device: native.Device
) -> Iterator[PlannedCall]:
    jaxpr = jax.make_jaxpr(expand, static_argnums=0)(op, arrays).jaxpr
    return planned_calls(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0], device)


def _mixer_calls(
    primitive: Any, op: Mixer, arrays: Mapping[str, Shaped], device: native.Device
) -> Iterator[PlannedCall]:
    chosen = plan_mixer(primitive, op, arrays, device)
    if chosen.family is not None:
        yield PlannedCall(primitive.direction, op, arrays, chosen)
        return
    for call in _calls_of(primitive.expand, op, arrays, device):
        refusals, slower = (
            {**chosen.refusals, **call.plan.refusals},
            chosen.slower | call.plan.slower,
        )
        yield call._replace(plan=dataclasses.replace(call.plan, refusals=refusals, slower=slower))


def _jaxprs_of(eqn: JaxprEqn) -> list[Jaxpr]:
    found = []

    def collect(jaxpr: Jaxpr) -> Jaxpr:
        found.append(jaxpr)
        return jaxpr

    map_jaxprs(collect, eqn.params)
    return found


def planned_calls(jaxpr: Jaxpr, device: native.Device) -> Iterator[PlannedCall]:
    """Each convolution in program order."""
    for eqn in jaxpr.eqns:
        if not isinstance(eqn.primitive, Operation):
            for inner in _jaxprs_of(eqn):
                yield from planned_calls(inner, device)
            continue
        op = eqn.params["op"]
        avals: list[Any] = [var.aval for var in eqn.invars]
        arrays = {
            role: jax.ShapeDtypeStruct(aval.shape, aval.dtype)
            for role, aval in zip(op.operands, avals, strict=True)
        }
        if eqn.primitive is update_p:
            yield PlannedCall("update", op, arrays, plan_update(op, arrays, device))
        elif isinstance(op, Mixer):
            yield from _mixer_calls(eqn.primitive, op, arrays, device)
        elif (chosen := plan(eqn.primitive, op, arrays, device)).expand is not None:
            yield from _calls_of(chosen.expand, op, arrays, device)
        else:
            yield PlannedCall(eqn.primitive.direction, op, arrays, chosen)
