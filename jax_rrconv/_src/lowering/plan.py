"""The one ranking of the ways to run a call. The lowering, `explain` and the drop-in all ask here.

A way is a family of native kernels, a form on the XLA path, or a rewrite into simpler calls. Each
makes an offer with an estimate, and the cheapest that fits in memory wins. Nothing is timed, so
every process agrees.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.interpreters import partial_eval

from jax_rrconv._src.backends import native, xla, xla_forms
from jax_rrconv._src.core.compat import inner_jaxprs
from jax_rrconv._src.core.operation import Expansion, Operation
from jax_rrconv._src.core.spec import Arrays, ForcedFamily

# These move no data.
_VIEWS = {"reshape", "squeeze", "stop_gradient", "optimization_barrier"}
# A branch keeps a GPU waiting for as long as this many launches.
_LAUNCHES_OF_A_BRANCH = 16


class Call(NamedTuple):
    primitive: Operation
    op: Any
    arrays: Mapping[str, Any]  # their abstract values
    device: native.Device
    partitioned: bool = False  # whether XLA will split what it is given by itself

    @classmethod
    def of(cls, eqn: JaxprEqn, device: native.Device) -> "Call":
        primitive: Any = eqn.primitive
        op = eqn.params["op"]
        return cls(primitive, op, dict(zip(op.operands, _types(eqn.invars), strict=True)), device)

    @property
    def kind(self) -> "Kind":
        return KINDS[type(self.op)]

    @property
    def sizes(self) -> list[int]:
        return [size for array in self.arrays.values() for size in array.shape]

    @property
    def obstacle(self) -> str:
        """Why no native kernel may run the call, whatever it computes."""
        if self.primitive.direction == "tangent":
            return "forward mode has no kernel of its own"
        if self.op.implementation == "xla":
            return "implementation='xla' was asked for"
        if 0 in self.sizes:
            return "an array is empty, so there is nothing to sum"
        if self.device.platform not in native.NATIVE_PLATFORMS:
            return "the native kernels need a CPU or an NVIDIA GPU"
        if any(map(jax.export.is_symbolic_dim, self.sizes)):
            return "the native kernels need sizes that are not symbolic"
        return self.device.obstacle

    @property
    def lacks_kernels(self) -> bool:
        return self.obstacle == self.device.obstacle != ""

    @property
    def is_priced(self) -> bool:
        """Costs are known only beside the native kernels, and a forced family ignores them."""
        has_sizes = all(not jax.export.is_symbolic_dim(size) and size > 0 for size in self.sizes)
        is_forced = isinstance(self.op.implementation, ForcedFamily)
        return self.device.kernels is not None and has_sizes and not is_forced

    def traced(self, expand: Expansion) -> Jaxpr:
        types = {role: jax.ShapeDtypeStruct(a.shape, a.dtype) for role, a in self.arrays.items()}
        return without_dead_code(jax.make_jaxpr(functools.partial(expand, self.op))(types).jaxpr)

    def parts(self, expand: Expansion) -> Iterator["Call"]:
        return calls_in(self.traced(expand), self.device, _usual_jaxprs)


@dataclasses.dataclass(frozen=True)
class Offer:
    name: str  # of the family or the form; for a rewrite, what it does
    microseconds: float = math.nan  # unknown, unless the call is priced
    work: native.Work | None = None  # what that estimate is for
    family: str | None = None
    form: xla.Method | None = None
    expand: Expansion | None = None  # the call in terms of simpler ones, which have their own plans
    is_shared: bool = False  # whether another call of the program pays for that rewrite's passes
    images_first: bool = False  # the order of the batch that a family gets
    fits: bool = True  # whether a rewrite's arrays stay near the size of the call's own
    is_fallback: bool = False  # whether it stands in for kernels that the device lacks


class Plan(NamedTuple):
    offers: list[Offer]  # the cheapest first
    refusals: Mapping[str, str]  # why each other family cannot run the call


class Kind(NamedTuple):
    """All that lowering and `explain` need to know of a kind of operation."""

    offers: Callable[[Call], Plan]  # without prices, the first wins
    run: Callable[[Call, Offer, Arrays], list[jax.Array]]  # on one device
    # The call as a function of the devices and its operands, unless XLA may split it by itself.
    split: Callable[[Call, list[Offer], Sequence[Any]], Callable[..., list[jax.Array]] | None]
    scratch_bytes: Callable[[Call, Offer], int]  # for a family's offer
    describe: Callable[[Call], str]


# By the type of their ``op``. The module of each kind enters it here.
KINDS: dict[type, Kind] = {}


def _rank(offer: Offer) -> tuple[bool, bool, float]:
    return math.isinf(offer.microseconds), not offer.fits, offer.microseconds


def plan(call: Call) -> Plan:
    offers, refusals = call.kind.offers(call)
    if call.is_priced:
        offers = sorted((_priced(call, offer) for offer in offers), key=_rank)
    return Plan(offers, refusals)


def choose(call: Call) -> Plan:
    """As `plan`, with an error unless there is an offer."""
    chosen = plan(call)
    if not chosen.offers:
        reasons = "; ".join(f"{name} {reason}" for name, reason in chosen.refusals.items())
        reason = (
            call.obstacle or f"no {call.device.platform.upper()} family takes this call: {reasons}"
        )
        raise ValueError(f"implementation={call.op.implementation!r} cannot run: {reason}")
    return chosen


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def _usual_jaxprs(eqn: JaxprEqn) -> list[Jaxpr]:
    """A rewrite branches only for values that are not finite. Others take the first branch."""
    return inner_jaxprs(eqn)[: 1 if eqn.primitive is jax.lax.cond_p else None]


def calls_in(
    jaxpr: Jaxpr, device: native.Device, inside: Callable[[JaxprEqn], list[Jaxpr]] = inner_jaxprs
) -> Iterator[Call]:
    """In program order."""
    for eqn in jaxpr.eqns:
        if isinstance(eqn.primitive, Operation):
            yield Call.of(eqn, device)
        for inner in inside(eqn):
            yield from calls_in(inner, device, inside)


def _types(variables: Iterable[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in variables]


def _priced(call: Call, offer: Offer) -> Offer:
    if offer.expand is None:
        return offer
    jaxpr = call.traced(offer.expand)
    largest = lambda arrays: max(map(xla_forms.size_in_bytes, arrays), default=0)
    made = [array for part in calls_in(jaxpr, call.device) for array in part.arrays.values()]
    own = _types([*jaxpr.invars, *jaxpr.outvars])
    # What the passes of a forward call hand on, as to a pool, is an activation and no copy.
    is_split = call.primitive.direction == "forward" and offer.expand == call.primitive.expanded
    fits = is_split or largest(made) <= largest(own) + xla_forms.SPARE_BYTES
    microseconds = _price(jaxpr, call.device, offer.is_shared)
    return dataclasses.replace(offer, microseconds=microseconds, fits=fits)


def _price(jaxpr: Jaxpr, device: native.Device, is_shared: bool = False) -> float:
    """The cheapest offer for each of our calls, and the passes that XLA makes between them.

    Those read each stored array that they use, and write each one that a call or the caller needs.
    A sum among them takes about as long as moving its terms once more.
    """
    total, waits, stored = 0.0, 0, set(jaxpr.invars)
    summed: set[Var] = set()
    reads: set[Var] = set()
    writes: set[Var] = set()
    for eqn in jaxpr.eqns:
        operands = {v for v in eqn.invars if isinstance(v, Var)}
        is_fused = False
        is_branch = eqn.primitive is jax.lax.cond_p
        waits += _LAUNCHES_OF_A_BRANCH * is_branch
        if isinstance(eqn.primitive, Operation):
            best = [*plan(Call.of(eqn, device)).offers, Offer("none", math.inf)][0]
            total, is_fused = total + best.microseconds, best.form == "taps"
        elif is_branch or any(any(calls_in(inner, device)) for inner in inner_jaxprs(eqn)):
            total += sum(_price(inner, device) for inner in _usual_jaxprs(eqn))
        elif eqn.primitive.name not in _VIEWS or not operands <= stored:
            reads |= operands & stored
            summed |= operands if eqn.primitive is jax.lax.reduce_sum_p else set()
            continue
        if not is_fused:
            writes |= operands - stored
            stored |= {*operands, *eqn.outvars}
    writes |= {v for v in jaxpr.outvars if isinstance(v, Var)} - stored
    moved = sum(map(xla_forms.size_in_bytes, _types([*reads, *writes, *summed])))
    return total + device.estimate(xla_forms.passes(len(writes) + waits, 0 if is_shared else moved))
