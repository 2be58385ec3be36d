"""The stem family, with the pools and epilogues that the shared suite leaves out."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jax_rrconv as rr
from tests.kernels.test_properties import CASES_PER_RUN, RUNS, for_random_data
from tests.kernels.test_sizes import needs_memory, noise
from tests.operations.test_fused_gradients import operands_of
from tests.support import reference, strategies
from tests.support.cases import Case
from tests.support.checks import check_vmap_against_a_loop, value_and_gradients
from tests.support.paths import compile_on, needs_cuda_build, needs_gpu, run_on
from tests.support.tolerance import assert_close, assert_same_bits


def stem(shape, window, out_channels, dtype="bfloat16", **options):
    return Case(shape, window, "stem", 1, out_channels, labels=None, dtype=dtype, **options)


# Aimed at the edges of cells, tiles, steps and slices, and at the limits of shared memory.
CASES = {
    "3x3": stem((2, 18, 34, 3), (3, 3), 64),
    "3x3-odd": stem((2, 17, 67, 3), (3, 3), 40, "float16"),
    "7x7-stride-2": stem((1, 33, 75, 3), (7, 7), 96, strides=2),
    "patches": stem((2, 24, 140, 4), (4, 4), 8, "float16", strides=4, padding="VALID"),
    "unequal": stem((2, 21, 30, 2), (2, 5), 24, strides=(3, 1), dilation=(5, 2)),
    "cropped": stem((3, 9, 11, 1), (3, 2), 16, padding=((-2, 7), (5, -1))),
    "largest": stem((1, 30, 128, 4), (16, 12), 32, strides=4),
    "one-cell": stem((3, 2, 2, 3), (1, 1), 1536),
}
TYPICAL = CASES["3x3-odd"]
every_pool = pytest.mark.parametrize("pool", [None, "max", "avg"])


def layer(path, case, pool, activation, a):
    options = case.options(path) | {"activation": activation}
    if pool is None:
        return rr.grouped_conv(**a, **options)
    return rr.conv_pool(**a, pool=pool, pool_window=2, **options)


def sums(case, a):
    return case.reference.products(a["x"], a["kernel"])[0] + np.float64(a.get("bias", 0))


def expected(case, pool, activation, a):
    y = reference.ACTIVATIONS[activation](sums(case, a))
    return y if pool is None else reference.pool(y, None, pool, 2)[0]


def check_values(case, pool, activation, biased=True):
    def operands(integers):
        a = operands_of(case, integers=integers)
        return a if biased else {name: a[name] for name in ("x", "kernel")}

    a = operands(False)
    conv = compile_on("stem", partial(layer, "stem", case, pool, activation), a)
    magnitude = expected(case, pool, None, jax.tree.map(abs, a)) + 1
    roundings = 2 if pool == "avg" else 1
    terms = a["kernel"][..., 0].size
    assert_close(conv(a), expected(case, pool, activation, a), magnitude, terms + 64, roundings)
    if pool != "avg" and activation in (None, "relu"):
        a = operands(True)
        wanted = expected(case, pool, activation, a).astype(case.dtype)
        np.testing.assert_array_equal(conv(a), wanted, strict=True)


def check_labels(case, normalize):
    x, kernel, _, regions = case.operands()
    bias, out_regions = case.values(case.out_shape[-1:], 8), case.reference.propagate(regions)
    products = partial(case.reference.products, regions=regions, pad_label=case.pad_label)
    counts = products(np.ones_like(x), np.ones_like(kernel))[0]
    scale = kernel[..., 0].size / np.maximum(counts, 1) if normalize else 1
    live = (out_regions != case.pad_label)[..., None]
    wanted = live * np.maximum(products(x, kernel)[0] * scale + np.float64(bias), 0)
    magnitude = products(abs(x), abs(kernel))[0] * scale + abs(np.float64(bias))

    options = {"bias": bias, "activation": "relu", "normalize": normalize}
    conv = lambda x: case.conv("stem", x, kernel, regions, **options)
    conv = compile_on("stem", conv, x)
    assert_close(conv(x), wanted, magnitude, kernel[..., 0].size + 64)
    for poison in (np.nan, np.inf):
        spoiled = conv(np.where((regions == regions.flat[0])[..., None], x.dtype.type(poison), x))
        others = out_regions != regions.flat[0]
        assert_same_bits(spoiled[others], conv(x)[others])


@needs_gpu
@pytest.mark.parametrize("normalize", [None, "count"])
@pytest.mark.parametrize("name", ["3x3-odd", "7x7-stride-2", "unequal", "cropped"])
@pytest.mark.parametrize(("labels", "pad_label"), [("noise", None), ("cells", 1)])
def test_labels(name, labels, pad_label, normalize):
    check_labels(CASES[name].but(labels=labels, pad_label=pad_label), normalize)


@needs_gpu
@every_pool
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_geometries(case, pool):
    check_values(case, pool, None)


@needs_gpu
@every_pool
@pytest.mark.parametrize("activation", list(reference.ACTIVATIONS)[1:])
def test_activations(activation, pool):
    check_values(TYPICAL, pool, activation, biased=pool != "max")


@needs_gpu
@pytest.mark.parametrize("run", range(RUNS))
def test_random_problems(run):
    def check(data):
        case = data.draw(strategies.cases("stem"), label="case")
        if case.labels is not None:
            return check_labels(
                case, data.draw(st.sampled_from([None, "count"]), label="normalize")
            )
        fits = len(case.window) == 2 and min(case.out_shape[1:3]) >= 2
        pool = data.draw(st.sampled_from([None, "max", "avg"] if fits else [None]), label="pool")
        activation = data.draw(st.sampled_from([None, "relu"]), label="activation")
        check_values(case, pool, activation, data.draw(st.booleans(), label="biased"))

    for_random_data(check, ("stem", run), CASES_PER_RUN)


# Aimed at the edges of strips and bands, and at outputs that the pool leaves out.
POOLED = {
    "3x3": CASES["3x3"],
    "3x3-odd": TYPICAL,
    "grey-valid": stem((3, 31, 32, 1), (3, 3), 8, padding="VALID"),
    "four-channels": stem((1, 9, 61, 4), (3, 3), 56, padding=((4, -3), (0, 6))),
    "5x5": stem((2, 28, 59, 1), (5, 5), 32, "float16"),
    "many-tracks": stem((300, 6, 130, 2), (3, 3), 16),
}


def pooled_step(case, activation, a, dy):
    y, pull = jax.vjp(partial(layer, "stem", case, "max", activation), a)
    return y, pull(jnp.asarray(dy))[0]


def pooled_gradients(case, activation, a, dy):
    z = sums(case, a)
    dz = reference.pool(reference.ACTIVATIONS[activation](z), dy, "max", 2)[1]
    dz = np.where(z > 0, dz, 0) if activation else dz
    _, dx, dkernel = case.reference.products(a["x"], a["kernel"], dz)
    return {"x": dx, "kernel": dkernel, "bias": dz.sum((0, 1, 2))}


@needs_gpu
@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("case", POOLED.values(), ids=POOLED)
def test_the_first_of_tied_maxima_gets_the_gradient(case, activation):
    a = operands_of(case, integers=True)
    y = expected(case, "max", activation, a)
    dy = case.values(y.shape, 9, integers=True)
    step, gradients = (
        partial(pooled_step, case, activation),
        pooled_gradients(case, activation, a, dy),
    )
    check = lambda result, wanted: np.testing.assert_array_equal(result, wanted.astype(case.dtype))
    jax.tree.map(check, run_on("stem", step, a, dy), (y, gradients))
    check(run_on("stem", lambda a, dy: step(a, dy)[1]["kernel"], a, dy), gradients["kernel"])


@needs_gpu
@pytest.mark.parametrize("name", ["3x3-odd", "5x5"])
def test_infinite_cotangents_of_a_pool_reach_only_what_their_taps_touch(name):
    case = POOLED[name]
    a = operands_of(case, integers=True)
    dy = case.values(expected(case, "max", "relu", a).shape, 9, integers=True)
    dy[0, 0, 0, ::2] = dy[-1, 3, 14, 1] = np.inf
    with np.errstate(invalid="ignore"):
        wanted = pooled_gradients(case, "relu", a, dy)
    for role, result in run_on("stem", partial(pooled_step, case, "relu"), a, dy)[1].items():
        np.testing.assert_array_equal(result, wanted[role].astype(case.dtype))


@needs_gpu
def test_vmap_of_the_gradients_of_a_pool():
    shape = jax.eval_shape(partial(layer, "stem", TYPICAL, "max", None), operands_of(TYPICAL)).shape
    examples = [
        operands_of(TYPICAL, i, True) | {"dy": TYPICAL.values(shape, 20 + i, True)}
        for i in range(2)
    ]
    step = lambda a: pooled_step(TYPICAL, "relu", {n: a[n] for n in a if n != "dy"}, a["dy"])[1]
    check_vmap_against_a_loop(
        "stem", step, examples, [("x",), ("kernel",), ("dy",), ("bias", "dy")]
    )


@needs_cuda_build
@pytest.mark.parametrize(
    ("case", "wanted"), [(CASES["3x3"], "stem stem"), (CASES["7x7-stride-2"], "stem gemm stem")]
)
def test_one_kernel_gives_all_gradients_of_a_small_pooled_window(case, wanted):
    conv = partial(layer, None, case, "max", "relu")
    choices = rr.explain(partial(value_and_gradients, conv), operands_of(case), platform="cuda")
    assert [choice.kernel.removeprefix("cuda:") for choice in choices] == wanted.split()


@needs_gpu
@every_pool
@pytest.mark.parametrize("activation", [None, "relu"])
def test_infinities_and_nan_reach_only_what_their_taps_touch(activation, pool):
    clean = operands_of(TYPICAL, integers=True)
    conv = compile_on("stem", partial(layer, "stem", TYPICAL, pool, activation), clean)
    for name, poison in itertools.product(clean, (np.inf, -np.inf, np.nan)):
        a = clean | {name: clean[name].copy()}
        a[name].flat[[0, a[name].size // 2 + 4]] = poison
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(conv(a), expected(TYPICAL, pool, activation, a))


@needs_gpu
@pytest.mark.parametrize("pool", [None, "max"])
def test_vmap_over_every_subset(pool):
    examples = [operands_of(TYPICAL, salt) for salt in range(3)]
    subsets = [s for count in (1, 2, 3) for s in itertools.combinations(examples[0], count)]
    conv = partial(layer, "stem", TYPICAL, pool, "relu")
    check_vmap_against_a_loop("stem", conv, examples, subsets)


@needs_gpu
@pytest.mark.parametrize("pool", [None, "max"])
@pytest.mark.parametrize("name", ["3x3-odd", "7x7-stride-2", "largest"])
def test_batches_that_get_the_tallest_tiles(name, pool):
    case = CASES[name].but(shape=(140, 250, 131, CASES[name].shape[-1]))
    a = jax.device_put(operands_of(case, integers=True))
    results = lambda path: run_on(path, partial(layer, path, case, pool, None), a)
    assert jnp.array_equal(results("stem"), results("general"))


@needs_gpu
def test_repeated_calls_give_the_same_bits():
    case = TYPICAL.but(shape=(16, 100, 100, 3))
    a = jax.device_put(operands_of(case))
    conv = compile_on("stem", partial(layer, "stem", case, None, None), a)
    for _ in range(20):
        assert_same_bits(conv(a), conv(a))


@needs_gpu
@needs_memory
@pytest.mark.parametrize("shape", [(1, 23200, 23200, 4), (8300, 256, 256, 4)], ids=str)
def test_more_than_2_to_the_31_elements(shape):
    case = stem(shape, (3, 3), 16)
    x = jax.jit(lambda: (noise(shape, 1, 3) - 1).astype(case.dtype))()
    kernel = case.values(case.kernel_shape, 2, integers=True)
    y = run_on("stem", partial(layer, "stem", case, "max", None), {"x": x, "kernel": kernel})
    corner = {"x": np.asarray(x[-1:, -8:, -8:]), "kernel": kernel}
    wanted = expected(case.but(shape=corner["x"].shape), "max", None, corner)
    np.testing.assert_array_equal(y[-1:, -3:, -3:], wanted[:, 1:, 1:])


@needs_cuda_build
@pytest.mark.parametrize(
    ("changes", "refusal"),
    [
        ({}, None),
        ({"shape": (2, 17, 67, 5)}, "at most 4 input channels"),
        ({"dtype": "float32"}, "only bfloat16 and float16"),
        ({"labels": "noise"}, None),
        ({"out_channels": 20}, "multiple of 8"),
        ({"strides": (1, 5)}, "strides of at most 4"),
        ({"dilation": (1, 8)}, "at most 16x16"),
        ({"out_channels": 552}, "this many weights"),
    ],
    ids=str,
)
def test_it_says_what_it_cannot_run(changes, refusal):
    case = TYPICAL.but(**changes)
    forward, *_ = rr.explain(case.step(None), *case.operands(), platform="cuda")
    can_run = forward.kernel == "cuda:stem" or "stem" in forward.slower
    assert can_run == (refusal is None) and (can_run or refusal in forward.refusals["stem"])
