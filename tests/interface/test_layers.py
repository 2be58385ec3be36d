"""The NNX and Linen layers against Flax's Conv."""

import importlib
import inspect
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_rrconv as rr
import jax_rrconv.linen
from tests.support.paths import ON_CPU, ON_GPU
from tests.support.tolerance import assert_trees_close

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it lags behind new JAX releases
importlib.import_module("jax_rrconv.nnx")

CHANNELS = 12
RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 8, 9, CHANNELS), np.float32)
REGIONS = RNG.integers(3, size=X.shape[:-1])
BIAS = {"bias_init": nnx.initializers.normal(1)}


class Nnx:
    flax, ours = nnx, rr.nnx

    def __init__(self, cls, inputs, kernel_size=(3, 3), seed=0, **options):
        self.layer = cls(CHANNELS, CHANNELS, kernel_size, rngs=nnx.Rngs(seed), **BIAS | options)
        self.graph, self.params = nnx.split(self.layer)

    def apply(self, params, *args, method="__call__", **kwargs):
        return getattr(nnx.merge(self.graph, params), method)(*args, **kwargs)


class Linen:
    flax, ours = linen, rr.linen

    def __init__(self, cls, inputs, kernel_size=(3, 3), seed=0, **options):
        self.layer = cls(CHANNELS, kernel_size, **BIAS | options)
        self.params, self.apply = self.layer.init(jax.random.key(seed), *inputs), self.layer.apply


both = pytest.mark.parametrize("api", [Nnx, Linen])

# For each layer: its own arguments, its further inputs, and the function that it stands for.
LAYERS = {
    "RegionConv": (
        {"pad_label": 0, "normalize": "count", "empty_value": 2},
        (REGIONS,),
        rr.region_conv,
    ),
    "GroupedConv": ({}, (), rr.grouped_conv),
    "MaskedConv": ({}, (REGIONS > 0,), rr.masked_conv),
    "PartialConv": ({"padding_mode": ("wrap", "edge")}, (REGIONS > 1,), rr.partial_conv),
    "ConvPool": ({"pool_window": 2, "pool": "avg", "pool_padding": "SAME"}, (), rr.conv_pool),
}


def value_and_gradients(model, params, *inputs):
    y, pull = jax.vjp(lambda params: model.apply(params, *inputs), params)
    return y, pull(jnp.cos(y))


@both
@pytest.mark.parametrize(
    "options",
    [
        {"feature_group_count": CHANNELS, "strides": (2, 1), "padding": "CIRCULAR"},
        {"feature_group_count": 3, "use_bias": False, "kernel_dilation": 2, "padding": "REFLECT"},
        {"strides": None, "kernel_dilation": None, "input_dilation": None, "padding": 2},
        {"input_dilation": (2, 3), "padding": [(1, 2), 0]},
        {"mask": np.tri(3)[..., None, None] * np.ones((3, 3, CHANNELS, CHANNELS), np.float32)},
        {"kernel_size": 4, "padding": "CAUSAL"},
        {"kernel_size": (2, 3, 3)},
    ],
    ids=lambda options: "-".join(options),
)
def test_grouped_conv_is_flax_conv(api, options):
    ours, theirs = (api(cls, (X,), **options) for cls in (api.ours.GroupedConv, api.flax.Conv))
    assert_trees_close(*(value_and_gradients(m, theirs.params, X) for m in (ours, theirs)))


@both
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_its_function_on_the_parameters_of_flax(api, name):
    own, inputs, function = LAYERS[name]
    options = {"feature_group_count": 4, "strides": 1}
    ours = api(getattr(api.ours, name), (X, *inputs), activation=nnx.gelu, **options, **own)
    theirs = api(api.flax.Conv, (X,), **options)
    jax.tree.map(np.testing.assert_array_equal, ours.params, theirs.params)
    bias, kernel = jax.tree.leaves(theirs.params)
    wanted = function(X, kernel, *inputs, bias=bias, activation="gelu", **options, **own)
    assert_trees_close(jax.jit(ours.apply)(theirs.params, X, *inputs), wanted)


@both
@pytest.mark.parametrize(
    ("x_type", "options"),
    [
        ("float32", {"dtype": jnp.bfloat16}),
        ("bfloat16", {}),
        ("float16", {"param_dtype": jnp.float16}),
        ("int32", {}),
    ],
)
def test_mixed_precision(api, x_type, options):
    x = jnp.asarray(X, x_type)
    ours, theirs = (api(cls, (x,), **options) for cls in (api.ours.GroupedConv, api.flax.Conv))
    results, wanted = (value_and_gradients(m, theirs.params, x) for m in (ours, theirs))
    for a, b in zip(jax.tree.leaves(results), jax.tree.leaves(wanted), strict=True):
        assert a.dtype == b.dtype
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        np.testing.assert_allclose(a, b, atol=0.05 * abs(b).max())


def test_preferred_element_type():
    options = {"dtype": jnp.bfloat16, "preferred_element_type": jnp.float32}
    ours, theirs = (Nnx(cls, (), **options).layer(X) for cls in (rr.nnx.GroupedConv, nnx.Conv))
    assert ours.dtype == theirs.dtype == jnp.float32
    assert_trees_close(ours, theirs)
    layers = (c(4, (3, 3), **options) for c in (rr.linen.RegionConvTranspose, linen.ConvTranspose))
    ours, theirs = (layer.init_with_output(jax.random.key(0), X)[0] for layer in layers)
    assert ours.dtype == theirs.dtype == jnp.float32
    assert_trees_close(ours, theirs)


def test_a_layer_works_where_the_drop_in_has_replaced_that_of_lax(monkeypatch):
    wanted = Nnx(nnx.Conv, ()).layer(X)
    monkeypatch.setattr(jax.lax, "conv_general_dilated", rr.conv_general_dilated)
    assert_trees_close(Nnx(rr.nnx.GroupedConv, ()).layer(X), wanted)


@both
def test_the_drop_in_changes_only_the_kernel_that_runs(api):
    options = {"feature_group_count": CHANNELS}
    theirs = api(api.flax.Conv, (X,), **options)
    ours = api(api.flax.Conv, (X,), conv_general_dilated=rr.conv_general_dilated, **options)
    assert len(rr.explain(ours.apply, ours.params, X)) == (ON_CPU or ON_GPU)
    assert_trees_close(*(value_and_gradients(m, theirs.params, X) for m in (ours, theirs)))


@both
@pytest.mark.parametrize("name", ["RegionConv", "GroupedConv"])
def test_streaming(api, name):
    x, labels = X[:, 0], (REGIONS[:, 0],) if name == "RegionConv" else ()
    options = {"padding": "CAUSAL", "kernel_dilation": 2, "activation": "silu"}
    model = api(getattr(api.ours, name), (x, *labels), 3, **options, **LAYERS[name][0])
    step = jax.jit(partial(model.apply, model.params, method="step"))
    state, outputs = model.layer.empty_state(x.shape), []
    for part in (slice(7), slice(7, 8), slice(8, 9)):
        y, state = step(state, *(a[:, part] for a in (x, *labels)))
        outputs.append(y)
    wanted = model.apply(model.params, x, *labels)
    assert_trees_close(jnp.concatenate(outputs, 1), wanted)
    assert_trees_close(step(state, x, *labels, reset=jnp.ones(2, bool))[0], wanted)


@both
@pytest.mark.parametrize("ours_saves", [True, False])
def test_orbax_round_trip(api, ours_saves, tmp_path):
    ours = api(api.ours.RegionConv, (X, REGIONS), seed=1)
    theirs = api(api.flax.Conv, (X,), seed=2)
    saved, loading = (ours, theirs) if ours_saves else (theirs, ours)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "layer", saved.params)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "layer", loading.params)
    jax.tree.map(np.testing.assert_array_equal, restored, saved.params)
    one_region = np.zeros_like(REGIONS)
    assert_trees_close(ours.apply(restored, X, one_region), theirs.apply(restored, X))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_nnx_sharding_metadata(axis_type):
    options = {"feature_group_count": CHANNELS}
    wanted = Nnx(rr.nnx.RegionConv, (), **options).layer(X, REGIONS)
    mesh = jax.make_mesh((2, 4), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))
    names = (None, None, None, "model")
    with jax.set_mesh(mesh):
        layer = Nnx(
            rr.nnx.RegionConv,
            (),
            kernel_init=nnx.with_partitioning(nnx.initializers.lecun_normal(), names),
            bias_metadata={"out_sharding": ("model",)},
            **options,
        ).layer
        y = nnx.jit(lambda layer, x: layer(x, REGIONS))(layer, jax.device_put(X, P("data")))
    assert layer.kernel[...].sharding.spec == P(*names)
    assert layer.bias[...].sharding.spec == P("model")
    assert y.sharding.spec == P("data", None, None, "model")
    assert_trees_close(y, wanted)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("batch", [(2,), (2, 1)], ids=str)
def test_out_sharding_is_that_of_nnx_conv(name, batch):
    own, labels, _ = LAYERS[name]
    x, *labels = (a.reshape(*batch, *a.shape[1:]) for a in (X, *labels))
    layer, theirs = Nnx(getattr(rr.nnx, name), (), **own).layer, Nnx(nnx.Conv, ()).layer
    mesh = jax.make_mesh((2, 4), ("a", "b"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    wanted, spec = layer(x, *labels), P("a", None, None, "b")
    with jax.set_mesh(mesh):
        y = jax.jit(lambda x: layer(x, *labels, out_sharding=spec))(x)
        assert (
            jax.tree.leaves(y)[0].sharding.spec
            == jax.jit(lambda x: theirs(x, spec))(x).sharding.spec
        )
    assert_trees_close(y, wanted)


@both
@pytest.mark.parametrize("name", LAYERS)
def test_a_call_takes_every_argument_that_flax_has_after_the_input(api, name):
    ours, theirs = (
        list(inspect.signature(cls.__call__).parameters)[2:]
        for cls in (getattr(api.ours, name), api.flax.Conv)
    )
    assert ours[len(ours) - len(theirs) :] == theirs


@both
def test_a_step_without_labels_warns_of_the_pad_label_0(api):
    x = X[:, 0]
    model = api(api.ours.RegionConv, (x, REGIONS[:, 0]), 3, padding="CAUSAL", pad_label=0)
    with pytest.warns(UserWarning, match="label 0, which is the pad_label"):
        model.apply(model.params, model.layer.empty_state(x.shape), x, method="step")


def test_linen_sharding_metadata():
    names = (None, None, None, "model")
    init = linen.with_partitioning(linen.initializers.lecun_normal(), names)
    model = Linen(rr.linen.RegionConv, (X, REGIONS), kernel_init=init)
    assert linen.get_partition_spec(model.params)["params"]["kernel"] == P(*names)
    plain = Linen(rr.linen.RegionConv, (X, REGIONS))
    assert_trees_close(*(m.apply(m.params, X, REGIONS) for m in (model, plain)))


@both
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_dilation": 2, "padding": 1}, "a layer without labels"),
        ({"conv_general_dilated": print}, "cannot use a custom conv_general_dilated"),
        ({"mask": np.ones(3)}, "mask multiplies the kernel"),
        ({"feature_group_count": 5}, "feature_group_count=5 must divide the 12 input channels"),
        ({"activation": jax.nn.elu}, "must be None, one of 'relu'"),
    ],
)
def test_errors(api, options, message):
    with pytest.raises(ValueError, match=message):
        model = api(api.ours.RegionConv, (X, REGIONS), **options)
        model.apply(model.params, X, REGIONS)


@both
def test_only_a_causal_layer_streams(api):
    with pytest.raises(ValueError, match=r"padding='SAME' cannot stream.*'CAUSAL' or \(2, 0\)"):
        api(api.ours.GroupedConv, (X,), 3).layer.empty_state(X.shape)
    with pytest.raises(ValueError, match="streaming needs input_dilation=1"):
        api(api.ours.GroupedConv, (X,), 3, padding=1, input_dilation=2).layer.empty_state(X.shape)


def test_the_package_does_not_import_flax():
    program = "import sys, jax_rrconv; sys.exit('flax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
