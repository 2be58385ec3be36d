"""conv_general_dilated against lax's."""

import inspect
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_rrconv as rr
from jax_rrconv._src.backends import native
from jax_rrconv._src.lowering import rules
from tests.support.paths import ON_CPU, ON_GPU, needs_cpu, needs_cuda_build
from tests.support.sampling import EXHAUSTIVE


def random_call(rng):
    rank, groups = rng.integers(1, 4), int(rng.choice([1, 2, 5, 12]))
    ins, outs = [(1, 1), (1, 1), (1, 2), (4, 4), (3, 2)][rng.integers(5)]
    ints = lambda low, high: rng.integers(low, high, rank).tolist()
    sizes = {"N": 2, "C": groups * ins, "I": ins, "O": groups * outs}
    spatial, window = dict(zip("XYZ", ints(4, 9), strict=False)), ints(1, 4)
    numbers = ["".join(rng.permutation([*ends, *spatial])) for ends in ("NC", "OI", "NC")]
    if by_default := rng.random() < 0.2:
        numbers = [ends + "".join(spatial) for ends in ("NC", "OI", "NC")]
    shapes = (
        [(sizes | spatial)[name] for name in numbers[0]],
        [(sizes | dict(zip(spatial, window, strict=True)))[name] for name in numbers[1]],
    )
    pairs = list(zip(ints(-1, 3), ints(0, 3), strict=True))
    options = {
        "window_strides": ints(1, 3),
        "padding": ["SAME", "VALID", "same_lower", pairs][rng.integers(4)],
        "lhs_dilation": [None, [1] * rank][rng.integers(2)],
        "rhs_dilation": [None, ints(1, 3)][rng.integers(2)],
        "dimension_numbers": None if by_default else tuple(numbers),
        "feature_group_count": groups,
        "precision": [None, "highest", lax.Precision.DEFAULT][rng.integers(3)],
    }
    if rng.random() < 0.15:
        options |= {"lhs_dilation": ints(2, 4), "padding": pairs}
    dtype = jnp.dtype(rng.choice(["float32", "float32", "bfloat16", "float16"]))
    # Sums of these are exact in every type, so the results must be equal.
    return [jnp.asarray(rng.integers(-1, 2, shape), dtype) for shape in shapes], options


def with_gradients(conv, lhs, rhs):
    y, pull = jax.vjp(conv, lhs, rhs)
    return y, *pull(jnp.sign(y))


@pytest.mark.parametrize("seed", range(6 if EXHAUSTIVE else 2))
def test_random_calls(seed):
    rng, taken = np.random.default_rng(seed), 0
    for _ in range(12):
        operands, options = random_call(rng)
        ours, theirs = (partial(m.conv_general_dilated, **options) for m in (rr, lax))
        taken += len(rr.explain(ours, *operands))
        results = jax.jit(partial(with_gradients, ours))(*operands)
        on_cpu = jax.device_put(operands, jax.devices("cpu")[0])
        for a, b in zip(results, jax.jit(partial(with_gradients, theirs))(*on_cpu), strict=True):
            np.testing.assert_array_equal(a, b, err_msg=str(options), strict=True)
    assert (taken > 0) == (ON_CPU or ON_GPU)


def depthwise(dtype="float32", rank=2, channels=16, **options):
    lhs, rhs = jnp.ones((2, channels, *[6] * rank), dtype), jnp.ones((16, 1, *[3] * rank), dtype)
    defaults = {"window_strides": [1] * rank, "padding": "VALID", "feature_group_count": channels}
    return (lhs, rhs), defaults | options


@pytest.mark.parametrize(
    "changes",
    [
        {"lhs_dilation": (2, 1), "padding": [(1, 1)] * 2, "window_strides": (2, 2)},
        {"channels": 1, "batch_group_count": 2},
        {"dtype": "int8"},
        {"dtype": "complex64"},
        {"dtype": "bfloat16", "preferred_element_type": jnp.float32},
        {"rank": 0},
        {"rank": 4},
        {"rhs_dilation": (4, 4)},
    ],
    ids=lambda changes: "-".join(map(str, changes.values())),
)
def test_what_is_handed_back_is_the_program_of_lax(changes):
    operands, options = depthwise(**changes)
    ours, theirs = (partial(m.conv_general_dilated, **options) for m in (rr, lax))
    assert str(jax.make_jaxpr(ours)(*operands)) == str(jax.make_jaxpr(theirs)(*operands))


@pytest.mark.parametrize("mesh_type", [None, AxisType.Auto, AxisType.Explicit])
def test_a_platform_without_kernels_gets_the_convolutions_of_lax(mesh_type):
    operands, options = depthwise()
    if mesh_type is not None:
        mesh = jax.make_mesh((2,), ("data",), (mesh_type,), devices=jax.devices("cpu")[:2])
        operands = jax.device_put(operands, tuple(NamedSharding(mesh, s) for s in (P("data"), P())))
    ours, theirs = (partial(m.conv_general_dilated, **options) for m in (rr, lax))
    assert not rr.explain(ours, *operands, platform="tpu")

    def operations(conv):
        traced = jax.jit(partial(with_gradients, conv)).trace(*operands)
        return re.findall(r"stablehlo\.(\w+)", traced.lower(lowering_platforms=("tpu",)).as_text())

    found, wanted = operations(ours), operations(theirs)
    assert found.count("convolution") == wanted.count("convolution") == 3
    assert set(found) - set(wanted) <= {"reshape", "transpose", "broadcast_in_dim"}


@needs_cuda_build
def test_one_trace_serves_every_platform():
    conv = partial(rr.conv_general_dilated, window_strides=(1, 1), padding="SAME")
    traced = jax.jit(conv).trace(jnp.ones((2, 1, 8, 8)), jnp.ones((1, 1, 3, 3)))
    for platform in ("cpu", "cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert (native.TARGET in text) == (platform != "tpu") != ("convolution" in text)


@pytest.mark.skipif(not (ON_CPU or ON_GPU), reason="needs native kernels")
def test_a_transposed_convolution_is_taken():
    operands, options = depthwise(lhs_dilation=(2, 3), padding=[(1, 2), (-1, 4)])
    ours, theirs = (partial(m.conv_general_dilated, **options) for m in (rr, lax))
    assert [choice.direction for choice in rr.explain(ours, *operands)] == ["input_grad"]
    operands = [a * jnp.arange(a.size).reshape(a.shape) % 5 for a in operands]
    results, wanted = (jax.jit(partial(with_gradients, f))(*operands) for f in (ours, theirs))
    jax.tree.map(np.testing.assert_array_equal, results, wanted)


@pytest.mark.parametrize("changes", [{}, {"dtype": "int8"}, {"channels": 1}])
def test_it_can_stand_in_the_place_of_lax(monkeypatch, changes):
    operands, options = depthwise(**changes)
    wanted = lax.conv_general_dilated(*operands, **options)
    monkeypatch.setattr(lax, "conv_general_dilated", rr.conv_general_dilated)
    conv = jax.jit(partial(lax.conv_general_dilated, **options))
    np.testing.assert_array_equal(conv(*operands), wanted)
    assert "convolution" in conv.trace(*operands).lower(lowering_platforms=("tpu",)).as_text()


def test_a_wide_convolution_is_handed_back():
    conv = partial(rr.conv_general_dilated, window_strides=(1, 1), padding="SAME")
    shapes = (32, 512, 14, 14), (512, 512, 3, 3)
    assert not rr.explain(conv, *(jax.ShapeDtypeStruct(s, "bfloat16") for s in shapes), gpu="H100")


@pytest.mark.parametrize(
    "changes", [{"feature_group_count": 3}, {"padding": "CIRCULAR"}, {"window_strides": (1,)}]
)
def test_errors_are_those_of_lax(changes):
    operands, options = depthwise(**changes)
    with pytest.raises((TypeError, ValueError, RuntimeError)) as theirs:
        lax.conv_general_dilated(*operands, **options)
    with pytest.raises(theirs.type, match=re.escape(str(theirs.value)[:40])):
        rr.conv_general_dilated(*operands, **options)


def test_the_signature_is_that_of_lax():
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(m.conv_general_dilated).parameters.values()]
        for m in (rr, lax)
    )
    assert ours == theirs


@needs_cpu
def test_a_missing_build_gets_a_warning(monkeypatch):
    monkeypatch.setattr(native, "cpu", None)
    monkeypatch.setattr(native, "cpu_unavailable_reason", "built without CPU kernels")
    rules._warn_once.cache_clear()
    jax.clear_caches()
    operands, options = depthwise()
    with pytest.warns(RuntimeWarning, match="built without CPU kernels"):
        assert (rr.conv_general_dilated(*operands, **options) == 9).all()
