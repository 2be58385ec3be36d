"""A function gives the same with and without accelerate, whatever JAX is set to or does with it."""

import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import compute_on
from jax.experimental import checkify, jet

import jax_rrconv as rr
from tests.interface.test_accelerate import KERNEL, X, conv
from tests.support.paths import (
    ON_CPU,
    ON_GPU,
    cuda_text,
    implementation,
    needs_cuda_build,
    needs_gpu,
    run_on,
)
from tests.support.sampling import EXHAUSTIVE
from tests.support.tolerance import assert_trees_close

pytestmark = pytest.mark.skipif(not (ON_CPU or ON_GPU), reason="needs native kernels")


def custom_jvp(x, k):
    f = jax.custom_jvp(conv)
    f.defjvp(lambda primals, tangents: jax.jvp(conv, primals, tangents))
    return f(x, k)


def custom_vjp(x, k):
    f = jax.custom_vjp(conv)
    f.defvjp(lambda *a: (conv(*a), a), lambda a, dy: jax.vjp(conv, *a)[1](dy))
    return f(x, k)


def operator(k):
    """Symmetric and positive definite."""
    return lambda v: 4 * v + conv(v, k + k[::-1, ::-1])


def custom_root(x, k):
    iterate = lambda f, v: lax.fori_loop(0, 30, lambda _, v: v - f(v) / 5, v)
    solve_tangent = lambda g, y: iterate(lambda v: g(v) - y, y)
    return lax.custom_root(lambda v: operator(k)(v) - x, x, iterate, solve_tangent)


def while_loop(x, k):
    step = lambda s: (s[0] + 1, conv(s[1], lax.stop_gradient(k)))
    return x * lax.while_loop(lambda s: s[0] < 2, step, (0, lax.stop_gradient(x)))[1]


FUNCTIONS = {
    "plain": conv,
    "jit": jax.jit(conv),
    "checkpoint": lambda x, k: jax.checkpoint(conv)(x, k),
    "scan": lambda x, k: lax.scan(lambda x, _: (conv(x, k), None), x, length=2)[0],
    "custom_jvp": custom_jvp,
    "custom_vjp": custom_vjp,
    "cond": lambda x, k: lax.cond(x.sum() > 0, conv, lambda x, k: -conv(x, k), x, k),
    "vmap": lambda x, k: jax.vmap(lambda x: conv(x[None], k)[0])(x),
    "map": lambda x, k: lax.map(lambda x: conv(x[None], k)[0], x),
    "while": while_loop,
    "cg": lambda x, k: jax.scipy.sparse.linalg.cg(operator(k), x, tol=1e-7)[0],
    "custom_root": custom_root,
    "jvp": lambda x, k: jax.jvp(conv, (x, k), (x, k))[1],
    "named_call": jax.named_call(conv, name="layer"),
}
# With the function that each bears on most. Newer versions of JAX add some.
SETTINGS = [
    ("jax_disable_jit", True, "scan"),
    ("jax_enable_x64", True, "jit"),
    ("jax_enable_checks", True, "cond"),
    ("jax_debug_nans", True, "plain"),
    ("jax_check_tracer_leaks", True, "scan"),
    ("jax_default_matmul_precision", "highest", "plain"),
    ("jax_numpy_dtype_promotion", "strict", "plain"),
    ("jax_use_direct_linearize", False, "checkpoint"),
    ("jax_remat3", True, "checkpoint"),
    ("jax_custom_vjp3", True, "custom_vjp"),
    ("jax_custom_jvp3", True, "custom_jvp"),
]


def check(function):
    operands = jnp.asarray(X), jnp.asarray(KERNEL)
    fresh = lambda *a: function(*a)
    assert rr.explain(rr.accelerate(fresh), *operands)
    with jax.disable_jit(False):
        assert (
            "stablehlo.convolution" not in jax.jit(rr.accelerate(fresh)).lower(*operands).as_text()
        )
    step = lambda f: jax.value_and_grad(lambda *a: jnp.sin(f(*a)).sum(), (0, 1))
    assert_trees_close(rr.accelerate(fresh)(*operands), fresh(*operands))
    assert_trees_close(*(jax.jit(step(f))(*operands) for f in (rr.accelerate(fresh), fresh)))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_inside_each_higher_order_primitive(name):
    check(FUNCTIONS[name])


@contextlib.contextmanager
def set_to(setting, value):
    before = jax.config.values[setting]
    jax.config.update(setting, value)
    try:
        yield
    finally:
        jax.config.update(setting, before)


@pytest.mark.parametrize(
    ("setting", "value", "name"),
    [
        (setting, value, name)
        for setting, value, own in SETTINGS
        for name in (dict.fromkeys([own, "jit", "checkpoint", "vmap"]) if EXHAUSTIVE else [own])
        if setting in jax.config.values
    ],
)
def test_under_each_setting(setting, value, name):
    with set_to(setting, value):
        check(FUNCTIONS[name])


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["bare", "in-jit"])
@pytest.mark.parametrize("path", ["accelerated", None, "xla"])
def test_float64_that_the_function_turns_on(path, inner, outer):
    direct = lambda x, k: rr.grouped_conv(x, k / 9, feature_group_count=16, implementation=path)

    def offset(conv, x):
        with jax.enable_x64():
            x, kernel = x.astype(jnp.float64), jnp.asarray(KERNEL, jnp.float64)
            wide = inner(lambda *a: conv(*a))
            return (wide(x + 1e6, kernel) - wide(x * 0 + 1e6, kernel)).astype(jnp.float32)

    ours = (
        rr.accelerate(partial(offset, conv)) if path == "accelerated" else partial(offset, direct)
    )
    step = lambda f: (f(jnp.asarray(X)), jax.grad(lambda x: jnp.sin(f(x)).sum())(jnp.asarray(X)))
    assert_trees_close(step(outer(ours)), step(lambda x: conv(x, KERNEL)))


def test_checkify_reports_a_nan():
    checked = checkify.checkify(rr.accelerate(conv), checkify.nan_checks)
    assert checked(X, KERNEL)[0].get() is None
    assert "nan generated" in checked(X * np.inf, KERNEL)[0].get()


@pytest.mark.parametrize("spread", [1, 2])
def test_jet(spread):
    numbers = ("NHWC", "HWIO", "NHWC")
    f = lambda x, k: lax.conv_general_dilated(
        jnp.sin(x), k, (1, 1), [(1, 1)] * 2, (spread,) * 2, None, numbers, 16
    )
    series = (X, 2 * X, -X), (KERNEL, -KERNEL, KERNEL)
    assert rr.explain(rr.accelerate(f), X, KERNEL)
    assert_trees_close(*(jet.jet(g, (X, KERNEL), series) for g in (rr.accelerate(f), f)))


def on_host(function):
    if hasattr(compute_on, "compute_on2"):  # before JAX 0.11, the name is a context manager's
        return compute_on.compute_on("device_host")(jax.jit(function))
    spaces = jax.memory.Space.Device
    return compute_on.compute_on(function, compute_type="device_host", out_memory_spaces=spaces)


HOST_CALLS = {
    "inside": rr.accelerate(on_host(conv)),
    "outside": on_host(rr.accelerate(conv)),
}


@needs_cuda_build
@pytest.mark.parametrize("where", HOST_CALLS)
def test_a_call_moved_to_the_host_has_no_custom_call(where):
    step = lambda f: jax.grad(lambda x, k: jnp.sin(f(x, k)).sum(), (0, 1))
    assert "@jax_rrconv" in cuda_text(step(rr.accelerate(conv)), X, KERNEL)
    assert "@jax_rrconv" not in cuda_text(step(HOST_CALLS[where]), X, KERNEL)


@needs_gpu
@pytest.mark.parametrize("where", HOST_CALLS)
def test_a_call_moved_to_the_host_runs(where):
    assert_trees_close(jax.jit(HOST_CALLS[where])(X, KERNEL), conv(X, KERNEL))


@needs_gpu
@pytest.mark.parametrize(
    ("override", "batch", "wanted"), [("1", 2, 144), ("0", 3, 144 + 144 / 2**12)]
)
def test_the_environment_turns_tf32_off(monkeypatch, override, batch, wanted):
    """Each setting has its own shape, since a process plans a call once."""
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    x, kernel = np.full((batch, 31, 33, 128), 1 + 2**-12, "f"), np.ones((3, 3, 16, 128), "f")
    options = {"padding": "VALID", "feature_group_count": 8, "precision": "default"}
    conv = partial(rr.grouped_conv, implementation=implementation("gemm"), **options)
    np.testing.assert_array_equal(run_on("gemm", conv, x, kernel), wanted)
