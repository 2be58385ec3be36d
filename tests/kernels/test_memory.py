"""Every kernel with each of its buffers in an allocation of its own, for the sanitizers.

Inside one jitted program, intermediate arrays share an allocation, where an overrun would hide.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from tests.kernels import test_launches, test_non_finite, test_regions, test_stem, test_values
from tests.operations import (
    test_channels_first,
    test_fused_gradients,
    test_masked,
    test_mixer,
    test_mixer_options,
    test_pool,
    test_quantized,
    test_serving,
)
from tests.support.cases import GEOMETRY, TYPICAL, Case, in_types, on_all_paths
from tests.support.paths import (
    implementation,
    native_rows,
    needs_gpu,
    needs_hopper,
    on_path,
    run_on,
)
from tests.support.sampling import EXHAUSTIVE
from tests.support.tolerance import assert_trees_close


def check_without_jit(path, fn, *args):
    wanted = run_on(path, fn, *args)
    jax.tree.map(np.testing.assert_array_equal, fn(*args), wanted)


def with_gradients(fn, *values):
    y, pull = jax.vjp(fn, *values)
    return y, pull(jnp.ones_like(y))


@pytest.mark.parametrize(
    ("path", "case"), native_rows(on_all_paths(GEOMETRY if EXHAUSTIVE else TYPICAL))
)
def test_geometries(path, case):
    check_without_jit(path, case.step(path), *case.operands(integers=True))


@pytest.mark.parametrize(
    ("path", "case"), native_rows(on_all_paths(in_types(TYPICAL, "float32", "bfloat16")))
)
def test_epilogues_and_gradients_alone(path, case):
    x, kernel, residual, regions = case.operands(integers=True)
    bias = case.values(case.out_shape[-1:], 8, integers=True)
    conv = partial(case.but(pad_label=1).conv, path, regions=regions)
    for fn, *values in [
        (lambda x: conv(x, kernel, residual=residual), x),
        (partial(conv, x), kernel),
        (lambda x, kernel, bias: conv(x, kernel, bias=bias, activation="relu"), x, kernel, bias),
    ]:
        check_without_jit(path, partial(with_gradients, fn), *values)


@pytest.mark.parametrize(
    ("path", "case"), native_rows(on_all_paths(in_types(TYPICAL, "float32", "bfloat16")))
)
def test_transposed_epilogues(path, case):
    _, kernel, dy, regions = case.operands(integers=True)
    options = case.options(path) | {"transpose_kernel": True, "activation": "relu"}
    options |= {"padding": "SAME", "bias": case.values(case.shape[-1:], 8, integers=True)}
    conv = partial(rr.region_conv_transpose, dy, kernel, **options)
    if regions is not None:
        ins, shape = np.int32(dy[..., 0] > 0), jax.eval_shape(conv).shape[:-1]
        conv = partial(conv, ins, np.resize(regions, shape) % 2)
    check_without_jit(path, lambda: conv())


@test_channels_first.every_case
def test_channels_first_images(path, case):
    values, others = test_channels_first.operands_of(case)
    step, values = (
        test_channels_first.make_step(path, case, True),
        test_channels_first.to_first(values),
    )
    assert_trees_close(step(*values, *others), run_on(path, step, *values, *others))


@pytest.mark.parametrize(
    ("path", "case"),
    [row for row in on_all_paths(TYPICAL, cpu=False) if row.values[0] in test_non_finite.REPAIRED]
    + [on_path("gemm", test_non_finite.LARGE["many-weights"], name="many-weights")]
    + [
        on_path("diagonal", test_non_finite.LARGE[n], name=n)
        for n in ("many-pixels", "many-tracks")
    ],
)
def test_repairs(path, case):
    x, kernel, dy, regions = case.operands(integers=True)
    x.flat[0], dy.flat[-1] = np.nan, np.inf
    floats = lambda *operands: [a.astype("float32") for a in case.step(path)(*operands)]
    check_without_jit(path, floats, x, kernel, dy, regions)


@pytest.mark.parametrize(
    ("path", "case", "pool", "activation"),
    [on_path("gemm", *row, name=name) for name, row in test_fused_gradients.FUSED.items()]
    + [on_path("general", c, None, "silu", name=n) for n, c in test_fused_gradients.SLOPES.items()],
)
def test_gradients_from_outputs(path, case, pool, activation):
    layer = partial(test_fused_gradients.layer, path, case, pool, activation)
    operands = test_fused_gradients.operands_of(case, integers=True)
    check_without_jit(path, partial(with_gradients, layer), operands)


@pytest.mark.parametrize(
    ("path", "case", "pool", "activation"),
    native_rows(
        on_path(path, *row, name=name)
        for name, row in test_pool.POOLS.items()
        for path in row[0].paths
    ),
)
def test_pools(path, case, pool, activation):
    pooled = partial(test_pool.pooled, path, case, pool, activation=activation)
    check_without_jit(path, pooled, test_pool.operands_of(case, integers=True))


@needs_gpu
@pytest.mark.parametrize("pool", [None, "max"])
@pytest.mark.parametrize("case", test_stem.CASES.values(), ids=test_stem.CASES)
def test_first_layers(case, pool):
    layer = partial(test_stem.layer, "stem", case, pool, "relu")
    operands = test_stem.operands_of(case, integers=True)
    operands["x"].flat[-1] = np.inf  # reaches the repair
    check_without_jit("stem", lambda a: layer(a).astype("float32"), operands)
    if pool is not None:  # writes the winners
        jax.block_until_ready(jax.vjp(layer, operands))


@needs_gpu
@pytest.mark.parametrize("case", test_stem.POOLED.values(), ids=test_stem.POOLED)
def test_gradients_of_pooled_first_layers(case):
    layer = partial(test_stem.layer, "stem", case, "max", "relu")
    operands = test_stem.operands_of(case, integers=True)
    check_without_jit("stem", partial(with_gradients, layer), operands)


@test_values.each_strided_result
def test_5x5_at_stride_2(path, index):
    case = test_values.STRIDED_5X5["cropped"]
    check_without_jit(path, test_values.one_result(path, case, index), *case.operands(True))


@needs_hopper
@pytest.mark.parametrize("case", test_launches.STACKED.values(), ids=test_launches.STACKED)
def test_stacks(case):
    x, kernel, dy, regions = case.operands(integers=True)
    regions[0] %= 2
    check_without_jit("banded", case.step("banded"), x, kernel, dy, regions)


@pytest.mark.parametrize("outs", [8, 1000], ids=["split-sums", "long-runs"])
@pytest.mark.parametrize("path", [on_path("gemm"), on_path("wide")])
def test_small_images_with_many_weights(path, outs):
    case = Case((2, 5, 7, 520), (3, 3), "", 1, outs, pad_label=1, dtype="bfloat16")
    check_without_jit(path, case.step(path), *case.operands(integers=True))


@needs_hopper
@pytest.mark.parametrize("name", ["strided", "dense-136", "dense-3d"])
def test_listed_rows(name):
    case = test_masked.CASES[name].on("wide")
    x, kernel, dy, _ = case.operands(integers=True)
    step, mask = partial(test_masked.masked_step, "wide", case), list(test_masked.masks(case))[1]
    check_without_jit("wide", step, x, kernel, dy.reshape(-1, dy.shape[-1])[0], dy, mask)


@needs_gpu
@pytest.mark.parametrize(
    ("path", "name", "dtype"),
    [
        ("diagonal", "5x5-cropped", "float32"),
        ("sequence", "1d-31-documents", "float16"),
        ("small", "3x3", "float32"),
        ("small", "3x3-stride-2-odd", "float32"),
        ("strip", "7x7-stride-2", "float32"),
        ("toeplitz", "1d-33-three-tiles", "float16"),
        ("wide", "dense-72", "float16"),
    ],
)
def test_kept_sums(path, name, dtype):
    case = GEOMETRY[name].but(dtype=dtype)
    x, kernel, _, regions = case.operands(integers=True)
    step = partial(with_gradients, partial(case.conv, path, regions=regions, activation="silu"))
    assert_trees_close(step(x, kernel), run_on(path, step, x, kernel))


@needs_gpu
@pytest.mark.parametrize("name", ["3x3-odd", "7x7-stride-2", "unequal", "cropped"])
def test_gradients_of_first_layers(name):
    case = test_stem.CASES[name].but(labels="noise", pad_label=1)
    check_without_jit("stem", case.step("stem"), *case.operands(integers=True))


@needs_gpu
@pytest.mark.parametrize("mode", ["zeros", "wrap"])
@pytest.mark.parametrize("normalize", ["count", "weight"])
@pytest.mark.parametrize("path", ["stencil", "pixel"])
def test_normalization(path, normalize, mode):
    case = GEOMETRY["5x5-three-channels"]
    x, kernel, _, regions = case.operands()
    conv = partial(case.conv, path, regions=regions, normalize=normalize, padding_mode=mode)
    step, values = partial(with_gradients, conv), (x, abs(kernel))
    assert_trees_close(step(*values), run_on(path, step, *values, helpers=True))


@needs_gpu
@pytest.mark.parametrize("normalize", ["count", "weight"])
@pytest.mark.parametrize("name", ["grouped", "groups-of-8-7x7", "grouped-no-labels"])
def test_divisors_of_groups(name, normalize):
    case = GEOMETRY[name]
    x, kernel, _, regions = case.operands()
    conv = partial(case.conv, "gemm", regions=regions, normalize=normalize, empty_value=2)
    for fn in (conv, partial(with_gradients, conv)):
        assert_trees_close(fn(x, abs(kernel)), run_on("gemm", fn, x, abs(kernel)))


@needs_hopper
@pytest.mark.parametrize("name", ["dense-72", "dense-64-to-136-no-labels"])
def test_wide_groups_in_tf32(name):
    case = GEOMETRY[name]
    x, kernel, dy, _ = case.operands(integers=True)
    step = partial(test_values.tf32_step, case)
    check_without_jit("wide", step, x, kernel, kernel[0, 0, 0], dy, dy)


@needs_gpu
@pytest.mark.parametrize("channels", [3, 8])
def test_maxima(channels):
    x, _, _, regions = Case((2, 9, 11, channels), (3, 3)).operands(integers=True)
    options = {"pool_window": 3, "pool_strides": 2, "pool_padding": 4, "pad_label": 1}
    pooled = partial(rr.region_pool, regions=regions, **options)
    check_without_jit("pool", partial(with_gradients, pooled), x)


@needs_gpu
@test_mixer.every_block
def test_mixers(block):
    options, values, dy = test_mixer.problem(block, 2, 77, 136)
    options |= {"regions": np.arange(154).reshape(2, 77) // 9, "pad_label": 3}
    step = test_mixer.gradients_of(
        rr.causal_conv1d, **options, implementation=implementation("mixer")
    )
    assert_trees_close(step(values, dy), run_on("mixer", step, values, dy))


@needs_gpu
def test_a_mixer_large_enough_for_rings():
    options, values, dy = test_mixer.problem("slices", 3, 1001, 2120)
    conv = partial(rr.causal_conv1d, **options, implementation=implementation("mixer"))
    check_without_jit("mixer", lambda values: conv(**values), values)
    step = test_mixer.gradients_of(conv)
    assert_trees_close(step(values, dy), run_on("mixer", step, values, dy))


@needs_gpu
@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 15, 30])
def test_mixers_with_options(seed):
    options, values, dy, dtype = test_mixer_options.problem(seed)
    operands = test_mixer_options.with_value(0, options["regions"] < 0, dtype, (values, dy))
    step = test_mixer_options.step_on("mixer", options)
    assert_trees_close(step(*operands), run_on("mixer", step, *operands))


@needs_gpu
@pytest.mark.parametrize("path", ["mixer", "general"])
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_serving_with_options(path, seed):
    test_serving.test_random_schedules_with_options(path, seed)


@needs_gpu
@pytest.mark.parametrize("path", ["mixer", "general"])
@pytest.mark.parametrize(("ragged", "has_parents"), [(False, False), (True, False), (True, True)])
def test_serving_with_wild_indices(path, ragged, has_parents):
    a = test_serving.operands()
    a["parents"] = np.int32([0, -(2**31), 1, 2**31 - 1, 2, 4, 8, 6, -2]) if has_parents else None
    a |= {"slots": np.int32([4, 2**31 - 1, 5]), "rejected": np.int32([-9, 2, 2**30])}
    a["cumulative_lengths"] = np.int32([-5, 5, 3, 99]) if ragged else None
    a["x"] = a["x"][: None if ragged else 3]
    serve = lambda path: jax.jit(partial(test_serving.serve, path))(a)
    jax.tree.map(np.testing.assert_array_equal, serve(path), serve("xla"))


@pytest.mark.parametrize(
    ("path", "case"), native_rows(on_all_paths(test_quantized.CASES, cpu=False))
)
def test_int8(path, case):
    conv = partial(test_quantized.quantized, path, case)
    check_without_jit(path, conv, test_quantized.operands_of(case))


@test_regions.native_cases
def test_statistics_with_wild_labels(path, case):
    """Wild labels must be traced, so this runs under jit."""
    test_regions.test_reductions_and_the_broadcast_are_exact(path, case)
    test_regions.check_norm(path, case, test_regions.norm_operands(case), epsilon=1e-2)
