"""The ranking, its rates, and the fit that finds them."""

import json
import random

import jax
import numpy as np
import pytest

import jax_rrconv as rr
from benchmarks import offers
from benchmarks.random_layers import draw_layer
from benchmarks.rates import fit_costs
from jax_rrconv._src.backends import native
from jax_rrconv._src.lowering.plan import calls_in, plan
from tests.interface.test_dispatch import problem
from tests.support.paths import needs_cpu, needs_cuda_build

SPARE_ARCHITECTURE = 10**6


@pytest.mark.parametrize(
    "platform", [pytest.param("cuda", marks=needs_cuda_build), pytest.param("cpu", marks=needs_cpu)]
)
def test_every_offer_for_random_layers_has_rates_for_all_its_work(platform):
    (file,) = native.COSTS.glob("cpu-0.json" if platform == "cpu" else "cuda-90.json")
    costs, draw = json.loads(file.read_text()), offers.Draw(platform, 0, 0, 2**22, False)
    for index in range(25):
        layer = draw_layer(7, index, draw.most_values)
        with jax.enable_x64(layer.dtype == "float64"), jax.numpy_rank_promotion("allow"):
            ranked = [plan(call).offers for call in offers.calls_of(layer, draw)]
        for work in (offer.work for listed in ranked for offer in listed if offer.work):
            counted = {name for name, count in work.counts.items() if count}
            assert counted <= costs[work.kernel].keys(), (work, layer)


@needs_cuda_build
def test_every_family_has_rates():
    costs = json.loads((native.COSTS / "cuda-90.json").read_text())
    assert {f"{family} gather" for family in native.cuda.families()} <= costs.keys()


@needs_cpu
def test_a_fit_finds_rates_by_which_the_module_gives_the_times_back():
    rng, calls = random.Random(0), []
    for _ in range(150):
        size, labels = 10 ** rng.uniform(3, 8), rng.random() < 0.5
        counts = {"start": 1, "bytes": size, "products": size * 10 ** rng.uniform(0, 2)}
        arithmetic = counts["products"] * 1e-5 * (3 if labels else 1) / 4
        work = native.Work("xla:taps gather", counts, {"labels": labels, "idle": rng.random()})
        calls.append([(work, 2 + np.hypot(size * 1e-4 / 4, arithmetic))])
    costs = fit_costs(calls, processors=4, known={})
    assert costs["xla:taps gather"]["products labels"] == pytest.approx(3, rel=0.1)
    native.cpu.set_costs(SPARE_ARCHITECTURE, costs)
    estimates = [native.cpu.estimate(*work, SPARE_ARCHITECTURE, 4) for ((work, _),) in calls]
    np.testing.assert_allclose(estimates, [time for ((_, time),) in calls], rtol=0.15)


def test_a_fit_keeps_what_its_times_say_nothing_about():
    known = {"one": {"start": 2, "bytes": 1e-3, "bytes labels": 3}, "other": {"start": 5}}
    works = [native.Work("one", {"start": 1, "bytes": 2**n}, {"labels": 0}) for n in range(8, 28)]
    costs = fit_costs([[(work, 2 + work.counts["bytes"] * 2e-3)] for work in works], 1, known)
    assert costs["other"] == known["other"]
    assert costs["one"] == pytest.approx(known["one"] | {"bytes": 2e-3}, rel=0.15)


@needs_cuda_build
def test_an_estimate_grows_with_the_call_and_shrinks_with_the_gpu():
    def estimate(batch, gpu):
        return rr.explain(*problem((batch, 56, 56, 96), (3, 3)), gpu=gpu)[0].microseconds

    assert 4 * estimate(16, "H100") < estimate(128, "H100") < estimate(128, "L4")
    assert rr.explain(*problem((2, 8, 8, 4), (3, 3)), platform="tpu")[0].microseconds is None


@needs_cuda_build
def test_a_rewrite_whose_arrays_outgrow_the_call_loses():
    """Repeating the channels of a strided multiplier would take four times its result."""
    kernel, device = (
        jax.ShapeDtypeStruct((7, 7, 1, 24), "float32"),
        native.find_device("cuda", "H100"),
    )
    conv = lambda x, kernel: rr.grouped_conv(x, kernel, strides=2, feature_group_count=3)

    def ranked(*shape):
        jaxpr = jax.make_jaxpr(conv)(jax.ShapeDtypeStruct(shape, "float32"), kernel).jaxpr
        return plan(next(calls_in(jaxpr, device))).offers

    *others, last = ranked(64, 512, 512, 3)
    assert last.name == "repeated channels" and last.microseconds < others[-1].microseconds
    assert ranked(8, 256, 256, 3)[-1].name != last.name
