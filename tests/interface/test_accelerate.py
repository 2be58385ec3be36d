"""accelerate on unedited models, and the policy that saves convolutions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_rrconv as rr
from tests.support.meshes import MESH_TYPES, make_mesh
from tests.support.paths import ON_CPU, ON_GPU
from tests.support.tolerance import assert_trees_close

pytestmark = pytest.mark.skipif(not (ON_CPU or ON_GPU), reason="needs native kernels")
_RNG = np.random.default_rng(0)
X, KERNEL = _RNG.standard_normal((2, 6, 6, 16), np.float32), _RNG.random((3, 3, 1, 16), np.float32)


def conv(x, kernel):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel / 9, (1, 1), "SAME", None, None, numbers, 16)


def check(fn, parameters, convolutions=1):
    loss = lambda parameters: jnp.sin(fn(parameters)).sum()
    ours, theirs = (jax.jit(jax.value_and_grad(f)) for f in (rr.accelerate(loss), loss))
    assert len(rr.explain(rr.accelerate(fn), parameters)) == convolutions
    assert "convolution" not in ours.lower(parameters).as_text()
    assert_trees_close(ours(parameters), theirs(parameters))


@pytest.mark.skipif(not ON_CPU, reason="runs on the CPU's devices")
@pytest.mark.parametrize("types", ["manual", "auto", "explicit"])
def test_it_reaches_into_meshes(types):
    mesh = make_mesh(MESH_TYPES.get(types, MESH_TYPES["auto"]))
    manual = jax.shard_map(conv, mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"))
    operands = jax.device_put((X, KERNEL), tuple(NamedSharding(mesh, s) for s in (P("a"), P())))
    with jax.set_mesh(mesh):
        fn = manual if types == "manual" else conv
        assert len(rr.explain(rr.accelerate(fn), *operands)) == 1
        gradient = lambda f: jax.jit(jax.grad(lambda x: jnp.sin(f(x, operands[1])).sum()))
        assert_trees_close(*(gradient(f)(operands[0]) for f in (rr.accelerate(fn), fn)))


def test_arguments_and_results_need_not_be_arrays():
    def fn(name, x, *, apply, twice):
        return {"name": name, "y": apply(x, KERNEL) * (2 if twice else 1), "none": None}

    result = rr.accelerate(fn)("layer", X, apply=conv, twice=True)
    assert (result["name"], result["none"]) == ("layer", None)
    assert_trees_close(result["y"], 2 * conv(X, KERNEL))


def test_constant_results_are_arrays():
    results = rr.accelerate(lambda: (jnp.float32(2), jnp.zeros(()), jnp.array([1, 2])))()
    assert all(isinstance(result, jax.Array) for result in results)
    assert [result.tolist() for result in results] == [2, 0, [1, 2]]


def test_a_second_eager_call_compiles_nothing(caplog):
    jitted = jax.jit(lambda x: conv(x, KERNEL))
    fn = rr.accelerate(lambda x: conv(jitted(x), KERNEL))
    for compiles in (True, False):
        caplog.clear()
        with jax.log_compiles():
            fn(X)
        assert ("Compiling" in caplog.text) == compiles


def test_equinox():
    eqx = pytest.importorskip("equinox")
    keys = jax.random.split(jax.random.key(0), 2)
    model = eqx.nn.Sequential(
        [
            eqx.nn.Conv2d(16, 16, 3, padding=1, groups=16, key=keys[0]),
            eqx.nn.Lambda(jax.nn.gelu),
            eqx.nn.ConvTranspose2d(16, 16, 4, stride=2, groups=4, key=keys[1]),
        ]
    )
    parameters, rest = eqx.partition(model, eqx.is_array)
    x = X.transpose(0, 3, 1, 2)
    with jax.numpy_rank_promotion("allow"):
        check(lambda parameters: jax.vmap(eqx.combine(parameters, rest))(x), parameters, 2)
        assert_trees_close(rr.accelerate(model)(x[0]), model(x[0]))


def test_linen():
    linen = pytest.importorskip("flax.linen")
    model = linen.Conv(16, (5, 5), feature_group_count=16)
    check(lambda parameters: model.apply(parameters, X), model.init(jax.random.key(0), X))


def test_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Conv(16, 32, (3, 3), feature_group_count=4, rngs=nnx.Rngs(0))
    check(lambda model: model(X), model)


def test_nnx_batch_statistics_come_back_as_a_result():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Conv(16, 16, (3, 3), feature_group_count=16, rngs=rngs),
        nnx.BatchNorm(16, rngs=rngs),
    )
    graph, state = nnx.split(nnx.Sequential(*layers))

    def step(state, x):
        model = nnx.merge(graph, state)
        return model(x), nnx.state(model)

    assert len(rr.explain(rr.accelerate(step), state, X)) == 1
    assert_trees_close(rr.accelerate(step)(state, X), jax.jit(step)(state, X))


def test_keras(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.DepthwiseConv2D(3)])
    weights = [variable.value for variable in model.trainable_variables]
    check(lambda weights: model.stateless_call(weights, [], X)[0], weights)


@pytest.mark.parametrize(("policy", "forward_calls"), [(None, 2), (rr.convolutions_saveable, 1)])
def test_a_checkpoint_policy_saves_our_convolutions(policy, forward_calls):
    block = jax.checkpoint(lambda kernel: jnp.sin(conv(X, kernel)), policy=policy)
    step = jax.value_and_grad(lambda kernel: rr.accelerate(block)(kernel).sum())
    directions = [choice.direction for choice in rr.explain(step, KERNEL)]
    assert directions == ["forward"] * forward_calls + ["kernel_grad"]


@pytest.mark.parametrize("activation", [None, "relu", "silu", "gelu"])
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_the_policy_saves_a_call_with_any_activation(activation, platform):
    x, kernel = (jax.ShapeDtypeStruct(s, "float32") for s in [(8, 56, 56, 96), (7, 7, 1, 96)])
    layer = partial(rr.grouped_conv, feature_group_count=96, activation=activation)
    block = jax.checkpoint(lambda *a: jnp.sin(layer(*a)).sum(), policy=rr.convolutions_saveable)
    choices = rr.explain(jax.value_and_grad(block, (0, 1)), x, kernel, platform=platform)
    assert [choice.direction for choice in choices].count("forward") == 1
