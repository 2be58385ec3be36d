"""jax.export, and lowering without devices."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding

import jax_rrconv as rr
from tests.support.paths import needs_cpu, needs_cuda_build
from tests.support.sampling import EXHAUSTIVE
from tests.support.tolerance import assert_trees_close
from tests.transformations.test_sharding import (
    MESH_TYPES,
    OPERATIONS,
    SPLITS,
    check,
    make_mesh,
    on_one_device,
    place,
    specs_of,
    step_of,
)

WEIGHTS = ("kernel", "bias")


def round_trip(function, types, **options):
    exported = jax.export.export(jax.jit(function), **options)(types)
    return jax.export.deserialize(exported.serialize(vjp_order=1)).call


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_symbolic_batch(name):
    conv, arrays = OPERATIONS[name]
    (batch,) = jax.export.symbolic_shape("batch")
    types = {
        role: jax.ShapeDtypeStruct(a.shape if role in WEIGHTS else (batch, *a.shape[1:]), a.dtype)
        for role, a in arrays.items()
    }
    loaded = round_trip(conv, types, platforms=("cpu", "cuda", "tpu"))
    for size in (1, 3) if EXHAUSTIVE else (3,):
        some = {role: a if role in WEIGHTS else a[:size] for role, a in arrays.items()}
        assert_trees_close(jax.jit(step_of(loaded))(some), jax.jit(step_of(conv))(some))


@pytest.mark.parametrize(("x", "kernel"), [("2, n, 4", "3, 4, 4"), ("2, 9, 4", "n, 4, 4")])
def test_a_symbolic_length_or_window_is_an_error(x, kernel):
    scope = jax.export.SymbolicScope()
    shapes = [jax.export.symbolic_shape(shape, scope=scope) for shape in (x, kernel)]
    with pytest.raises(
        ValueError, match=r"grouped_conv: .*must not be symbolic, though batch sizes may"
    ):
        jax.eval_shape(rr.grouped_conv, *(jax.ShapeDtypeStruct(s, "float32") for s in shapes))


@pytest.mark.parametrize("types", ["auto", "explicit"])
@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("name", ["depthwise", "max-pool"])
def test_an_abstract_mesh(name, implementation, types):
    conv, arrays = OPERATIONS[name]
    step = step_of(partial(conv, implementation=implementation))
    mesh, specs = make_mesh(MESH_TYPES[types]), specs_of(arrays, *SPLITS["both"])
    abstract = {
        role: jax.ShapeDtypeStruct(
            a.shape, a.dtype, sharding=NamedSharding(mesh.abstract_mesh, specs[role])
        )
        for role, a in arrays.items()
    }
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = jax.jit(step).trace(abstract).lower(lowering_platforms=("cpu",))
        exported = jax.export.export(jax.jit(step), platforms=("cpu",))(abstract)
    assert "num_partitions = 8" in lowered.as_text() and exported.nr_devices == 8
    loaded, wanted = jax.export.deserialize(exported.serialize()), on_one_device(step, arrays)
    with jax.set_mesh(mesh):
        check(loaded.call, place(mesh, arrays, specs), wanted)


def test_an_export_from_real_devices():
    conv, arrays = OPERATIONS["packed"]
    sharded = place(make_mesh(), arrays, specs_of(arrays, *SPLITS["both"]))
    loaded = round_trip(conv, sharded, platforms=("cpu",))
    np.testing.assert_allclose(jax.jit(loaded)(sharded), on_one_device(conv, arrays), atol=1e-5)


@needs_cpu
def test_a_cpu_mixer_is_a_custom_call_only_if_asked():
    x = np.random.default_rng(0).standard_normal((2, 8, 64), np.float32)
    allowed = rr.export_checks()

    def exported(path):
        loss = lambda x: rr.causal_conv1d(x, x[0, :4], out_gate=x, implementation=path).sum()
        program = jax.export.export(jax.jit(jax.value_and_grad(loss)), disabled_checks=allowed)(x)
        return jax.export.deserialize(program.serialize())

    portable, ours = exported(None), exported("native")
    assert "@jax_rrconv" not in portable.mlir_module()
    assert ours.mlir_module().count("@jax_rrconv_mixer") == 2
    assert_trees_close(ours.call(x), portable.call(x))


@pytest.mark.parametrize(
    ("platform", "path"),
    [
        pytest.param("cuda", "native", marks=needs_cuda_build),
        pytest.param("cpu", "native", marks=needs_cpu),
    ],
)
def test_one_list_allows_every_custom_call(platform, path):
    x, kernel = np.ones((2, 8, 256), np.float32), np.ones((4, 1, 256), np.float32)
    options = {"feature_group_count": 256, "implementation": path}

    def serve(state, x, pool):
        y, state = rr.causal_conv_step(state, x, kernel, **options)
        y = rr.grouped_conv(y, kernel, strides=2, **options)
        return state, rr.causal_conv1d_update(pool, y[:, 0], kernel, [0, 1], implementation=path)

    export = jax.export.export(
        jax.jit(serve), platforms=[platform], disabled_checks=rr.export_checks()
    )
    text = export(rr.CausalState.empty((2,), 4, 256), x, x).mlir_module()
    assert set(re.findall(r"@jax_rrconv_(\w+)", text)) == {"conv", "mixer", "update"}
