"""region_pool against a loop over windows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from tests.support.paths import (
    cpu_paths,
    implementation,
    needs_cpu,
    needs_cuda_build,
    on_path,
    run_on,
)
from tests.support.tolerance import assert_trees_close

GEOMETRY = {
    "overlapping": ((7, 8), (3, 3), (2, 2), ((1, 1), (0, 1))),
    "disjoint-cropped": ((6, 9), (2, 3), (2, 3), ((0, 0), (-1, 0))),
    "long": ((45,), (40,), (3,), ((41, 2),)),
    "3d": ((3, 4, 4), (2, 2, 2), (1, 2, 3), ((0, 0),) * 3),
}


def reference(pool, x, dy, regions, out_regions, window, strides, padding):
    y, dx = np.zeros_like(dy), np.zeros_like(x)
    for n, *o in np.ndindex(out_regions.shape):
        label, first = out_regions[n, *o], np.multiply(o, strides) - np.array(padding)[:, 0]
        taps = (first + tap for tap in np.ndindex(window))
        inside = [(n, *i) for i in taps if (i >= 0).all() and (i < x.shape[1:-1]).all()]
        kept = [i for i in inside if regions[i] == label != 2]
        for c in range(x.shape[-1]):
            values = [x[*i, c] for i in kept]
            for i in [kept[np.argmax(values)]] if pool == "max" and kept else kept:
                share = 1 if pool == "max" else 1 / len(kept)
                y[n, *o, c] += share * x[*i, c]
                dx[*i, c] += share * dy[n, *o, c]
    return y, dx


@pytest.mark.parametrize("name", GEOMETRY)
@pytest.mark.parametrize(("channels", "dtype"), [(3, "float32"), (24, "bfloat16"), (4, "float16")])
@pytest.mark.parametrize(
    ("path", "pool"),
    [
        on_path(*row, name=row[1])
        for row in [("xla", "max"), ("pool", "max"), ("xla", "avg"), ("strip", "avg")]
        + [(path, "max") for path in cpu_paths("pool", every_set=True)]
        + [(path, "avg") for path in cpu_paths("pixel", "depthwise")]
    ],
)
def test_values_and_gradients_with_ties_and_nan_under_the_pad_label(
    path, pool, channels, dtype, name
):
    if path.startswith("pixel"):
        channels = min(channels, 16)  # the most that it takes
    (spatial, window, strides, padding), rng = GEOMETRY[name], np.random.default_rng(0)
    options = {"pool_window": window, "pool_strides": strides, "pool_padding": padding}
    regions = rng.integers(3, size=(2, *spatial))
    shape = rr.propagate_regions(regions, window, strides=strides, padding=padding).shape
    out_regions = rng.integers(4, size=shape)  # no input has the label 3
    x = np.where(regions[..., None] == 2, np.nan, rng.integers(-3, 0, (*regions.shape, channels)))
    dy = np.where(out_regions[..., None] == 2, np.nan, rng.integers(-3, 4, (*shape, channels)))

    def step(x, dy):
        pooled = lambda x: rr.region_pool(
            x,
            regions,
            out_regions,
            pool=pool,
            pad_label=2,
            implementation=implementation(path),
            **options,
        )
        y, pull = jax.vjp(pooled, x)
        return y, *pull(dy)

    wanted = reference(pool, x, dy, regions, out_regions, window, strides, padding)
    results = run_on(
        path, step, x.astype(jnp.dtype(dtype)), dy.astype(jnp.dtype(dtype)), helpers=pool == "avg"
    )
    assert_trees_close(results, wanted)


@pytest.mark.parametrize("path", [on_path(path) for path in ["pool", *cpu_paths("pool")]])
@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize(("window", "stride"), [((3, 3), 2), ((2, 4), 1), ((15, 17), 5)])
def test_the_kernels_give_the_bits_of_the_xla_path(path, window, stride, dtype, labelled):
    rng = np.random.default_rng(0)
    values = np.array([-np.inf, -1, -0.0, 0, 1, 2, np.inf, np.nan], jnp.dtype(dtype))
    x = rng.choice(
        values,
        (3, 37, 41, 136 if path == "pool" else 19),
        p=[0.3, 0.3, 0.15, 0.15, 0.05, 0.04, 0.005, 0.005],
    )
    regions = rng.integers(2, size=(2, 1, 37, 41), dtype=np.int32) if labelled else None

    def step(on):
        def pooled(x, regions):
            options = {"pool_strides": stride, "pool_padding": "SAME"}
            return rr.region_pool(
                x, regions, pool_window=window, **options, implementation=implementation(on)
            )

        y, pull = jax.vjp(lambda x: jax.vmap(pooled, (None, 0), axis_size=2)(x, regions), x)
        return y, *pull(jnp.ones_like(y))

    with jax.enable_x64(dtype == "float64"):
        results, wanted = (run_on(p, lambda p=p: step(p)) for p in (path, "xla"))
    jax.tree.map(
        np.testing.assert_array_equal, *jax.tree.map(np.float64, jax.device_get((results, wanted)))
    )
    np.testing.assert_array_equal(
        *(np.signbit(np.nan_to_num(np.float64(r[0]))) for r in (results, wanted))
    )


@needs_cuda_build
@pytest.mark.parametrize(("window", "kernel"), [(255, "cuda:pool"), (256, "xla:taps")])
def test_a_gpu_records_the_winners_of_up_to_255_taps(window, kernel):
    loss = lambda x: rr.region_pool(x, None, pool_window=window).sum()
    choices = rr.explain(jax.grad(loss), np.ones((1, 512, 8), np.float32), gpu="H100")
    assert [choice.kernel for choice in choices] == [kernel] * 2


@needs_cpu
def test_a_cpu_takes_a_maximum_on_its_kernels_in_both_passes():
    loss = lambda x: rr.region_pool(x, None, pool_window=3, pool_strides=2).sum()
    choices = rr.explain(jax.grad(loss), np.ones((1, 32, 32, 64), np.float32))
    assert [choice.kernel for choice in choices] == [f"cpu:{cpu_paths('pool')[0]}"] * 2


def test_nan_and_infinity_stay_in_their_regions():
    x = np.float32([1, np.nan, 5, -np.inf, -np.inf, 2])[:, None]
    y = rr.region_pool(x, [0, 0, 1, 2, 2, 3], pool_window=(3,), pool_strides=1, pool_padding="SAME")
    np.testing.assert_array_equal(y[:, 0], [np.nan, np.nan, 5, -np.inf, -np.inf, 2])


def test_channels_first_half_values_and_no_labels():
    x = np.full((1, 2, 4, 6), 60000, np.float16)
    numbers = ("NCHW", "OIHW", "NCHW")
    y = rr.region_pool(
        x, None, pool_window=3, pool_padding=1, pool="avg", dimension_numbers=numbers
    )
    np.testing.assert_array_equal(y, x[:, :, :2, :2], strict=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.ones((4, 2))}, "one batch axis if the window is an int"),
        ({"regions": [0] * 3}, r"regions has shape \(3,\)"),
        ({"pool": "min"}, "must be 'max' or 'avg'"),
        ({"pool_window": 5}, "must fit"),
    ],
)
def test_errors(changes, message):
    with pytest.raises(ValueError, match=f"^region_pool: .*{message}"):
        rr.region_pool(**{"x": np.ones((1, 4, 2)), "regions": [0] * 4, "pool_window": 2} | changes)


def test_a_bfloat16_maximum_compiles_on_the_xla_path():
    x = np.random.default_rng(0).integers(-9, 9, (5, 165, 165, 3)).astype(jax.numpy.bfloat16)
    options = {"pool_window": (3, 3), "pool_strides": 2, "pool_padding": "SAME"}
    pool = lambda x: rr.region_pool(x, None, **options, implementation="xla")
    y = run_on("xla", pool, x, optimized=True)
    np.testing.assert_array_equal(np.float32(y), pool(np.float32(x)))
