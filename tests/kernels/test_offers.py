"""Any offer gives the same results, so no fit on any device can make a call wrong."""

import random

import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import jax_rrconv as rr
from jax_rrconv._src.lowering import plan
from tests.kernels.test_properties import CASES, for_random_data
from tests.support import strategies
from tests.support.cases import only_units

KINDS = ("depthwise", "multiplier", "last-layer", "grouped")
OPERATIONS = ("plain", "relu", "count", "weight", "partial", "pool")


def draw_case(data, kind):
    case = data.draw(strategies.cases("pixel"), label="case")
    groups = min(case.groups, 4)
    few, many = (data.draw(st.integers(*bounds)) for bounds in [(1, 4), (5, 12)])
    groups, ins, outs = {
        "depthwise": (case.groups, 1, 1),
        "multiplier": (groups, 1, few + 1),
        "last-layer": (1, many, few),
        "grouped": (groups, many, few),
    }[kind]
    case = case.but(
        shape=(*case.shape[:-1], groups * ins), groups=groups, out_channels=groups * outs
    )
    return case.but(strides=1, padding="SAME") if kind == "last-layer" else case


def check_offers(data, kind, monkeypatch):
    case = draw_case(data, kind)
    operation = data.draw(st.sampled_from(OPERATIONS), label="operation")
    is_exact = operation in ("plain", "relu", "pool")
    case = case if is_exact else case.but(dtype="float32")
    *values, dy, regions = case.operands(integers=True)
    x, kernel = map(only_units, values)
    kernel = abs(kernel) if operation == "weight" else kernel
    bias = case.values(dy.shape[-1:], 8, True)
    mask = case.rng(9).random(x.shape[:-1]) < 0.6

    def step(path, x, kernel, bias):
        def conv(x, kernel, bias):
            options = {
                "bias": bias,
                "activation": "relu" if operation in ("relu", "pool") else None,
            }
            if operation == "partial":
                return rr.partial_conv(x, kernel, mask, **case.options(path), **options)[0]
            if operation == "pool":
                options |= {"pool_window": 2, "pool_padding": "SAME"}
                return rr.conv_pool(x, kernel, **case.options(path), **options)
            options["normalize"] = None if is_exact else operation
            return case.conv(path, x, kernel, regions, **options)

        y, pull = jax.vjp(conv, x, kernel, bias)
        return y, *pull(only_units(case.values(y.shape, 3, True)))

    run = lambda path: jax.jit(lambda *values: step(path, *values))(x, kernel, bias)
    wanted = run("xla")
    for seed in data.draw(st.lists(st.integers(0, 999), min_size=2, max_size=2), label="orders"):
        with monkeypatch.context() as patch:
            # The handler ranks the families by itself, so they only move as one.
            order = lambda offer, seed=seed: random.Random(
                f"{seed} {offer.family is None and offer.name}"
            ).random()
            patch.setattr(plan, "_rank", order)
            results = run(None)
        for result, other in zip(results, wanted, strict=True):
            tolerance = 0 if is_exact else 1e-4 * (1 + np.abs(other).max())
            np.testing.assert_allclose(np.float32(result), np.float32(other), 0, tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_offers_in_any_order_give_the_same_step(kind, monkeypatch):
    for_random_data(lambda data: check_offers(data, kind, monkeypatch), kind, CASES // 7)
