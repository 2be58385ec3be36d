"""Statistics within regions on meshes and in exported programs."""

import re
from functools import partial

import jax
import numpy as np
import pytest

import jax_rrconv as rr
from tests.kernels import test_regions
from tests.kernels.test_regions import Case, assert_close, norm_operands, norm_step_in_numpy
from tests.releases import programs
from tests.support.paths import cuda_text, needs_cpu, needs_cuda_build

CASE = Case((4, 48, 8), 4, 10, "float32", groups=2)
OPTIONS = {"activation": "silu"}


@needs_cpu
@pytest.mark.parametrize("path", [None, "xla"])
@pytest.mark.parametrize("first", [False, True], ids=["last", "first"])
@pytest.mark.parametrize(
    "spec", [("i", "j", "k"), (None, ("k", "i", "j"), None), ("j", None, ("i", "k"))], ids=str
)
def test_a_sharded_norm_with_a_large_mean(spec, first, path):
    """The last split cuts through the groups."""
    case = Case(**vars(CASE) | {"first": first})
    values, dy, labels = norm_operands(case)
    values["x"] += 1e4
    mesh = jax.make_mesh((2, 2, 2), tuple("ijk"), (jax.sharding.AxisType.Auto,) * 3)
    place = lambda a: jax.device_put(
        a, jax.NamedSharding(mesh, jax.P(*spec[: a.ndim * (a.ndim > 1)]))
    )
    step = jax.jit(partial(test_regions.norm_step, path, case, OPTIONS))
    results = step(*jax.tree.map(place, (values, dy, labels)))
    assert_close(results, norm_step_in_numpy(case, values, dy, **OPTIONS))


@needs_cpu
def test_a_norm_inside_shard_map_sums_the_gradients_of_its_parameters():
    values, dy, labels = norm_operands(CASE)
    specs = {role: jax.P("i") if array.ndim > 1 else jax.P() for role, array in values.items()}
    step = jax.shard_map(
        partial(test_regions.norm_step, None, CASE, OPTIONS),
        mesh=jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,)),
        in_specs=(specs, jax.P("i"), jax.P("i")),
        out_specs=specs | {"y": jax.P("i")},
    )
    assert_close(jax.jit(step)(values, dy, labels), norm_step_in_numpy(CASE, values, dy, **OPTIONS))


def test_an_export_with_a_symbolic_batch_for_every_platform():
    operands, (batch,) = norm_operands(CASE), jax.export.symbolic_shape("batch")
    symbolic = lambda a: jax.ShapeDtypeStruct(
        (batch, *a.shape[1:]) if a.ndim > 1 else a.shape, a.dtype
    )
    step = jax.jit(partial(test_regions.norm_step, None, CASE, OPTIONS))
    exported = jax.export.export(step, platforms=("cpu", "cuda", "tpu"))(
        *jax.tree.map(symbolic, operands)
    )
    assert_close(exported.call(*operands), norm_step_in_numpy(CASE, *operands[:2], **OPTIONS))


@needs_cpu
@pytest.mark.parametrize("name", ["norm", "norm-first", "reduce-2", "reduce-300"])
def test_an_export_keeps_the_kernels(name):
    step, types = programs.programs("cpu")[name]
    export = jax.export.export(jax.jit(partial(step, "native")), disabled_checks=rr.export_checks())
    loaded, operands = jax.export.deserialize(export(*types).serialize()), programs.operands(types)
    assert "@jax_rrconv_statistic" in loaded.mlir_module()
    for result, wanted in zip(
        loaded.call(*operands), jax.jit(partial(step, "xla"))(*operands), strict=True
    ):
        np.testing.assert_allclose(result, wanted, 1e-5, 1e-5)


@needs_cuda_build
def test_a_broadcast_is_left_to_fuse_on_a_gpu_unless_it_is_a_gradient():
    def step(x, labels):
        means, pull = jax.vjp(lambda x: rr.region_reduce(x, labels, 4, reduction="mean"), x)
        return x * rr.region_broadcast(means, labels), pull(means)

    x = jax.ShapeDtypeStruct((16, 160, 160, 144), "bfloat16")
    choices = rr.explain(step, x, jax.ShapeDtypeStruct(x.shape[:-1], "int32"), gpu="H100")
    assert [choice.kernel for choice in choices] == ["cuda:regions", "xla:taps", "cuda:regions"]


@needs_cuda_build
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize("count", [4, 1000])
def test_no_sum_on_a_gpu_is_a_scatter(count, dtype):
    """XLA's has no fixed order."""

    def loss(x, labels):
        means = rr.region_reduce(x, labels, count, reduction="mean")
        x *= rr.region_broadcast(
            means + rr.region_reduce(x, labels, count, reduction="max"), labels
        )
        return rr.region_norm(x, labels, count, groups=2).sum()

    with jax.enable_x64():
        types = jax.ShapeDtypeStruct((2, 999, 6), dtype), jax.ShapeDtypeStruct((2, 999), "int32")
        text = cuda_text(jax.value_and_grad(loss), *types)
    assert "@jax_rrconv_statistic" in text and not re.search(r"\.scatter", text)
