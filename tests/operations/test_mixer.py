"""causal_conv1d against its formula."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from tests.support.paths import (
    compile_on,
    cpu_paths,
    cuda_text,
    implementation,
    needs_cpu,
    needs_cuda_build,
    needs_gpu,
    on_path,
    run_on,
)
from tests.support.tolerance import assert_same_bits, assert_trees_close

_RNG = np.random.default_rng(0)
X, KERNEL = _RNG.standard_normal((2, 19, 40), np.float32), _RNG.standard_normal((4, 8), np.float32)
REGIONS = np.repeat([[0, 1, 2, -1], [5, -1, 5, 3]], [5, 1, 9, 4], 1)


def blocks(n):
    """The options of each kind of block on an x with 5 * n channels. None is an array."""
    part = lambda i: slice(i * n, (i + 1) * n)
    return {
        "mamba-2": {"channels": part(2), "activation": "silu", "bias": None},
        "lfm2": {"in_gate": part(0), "out_gate": part(1), "channels": slice(-n, None)},
        "canon": {"channels": part(0), "skip": part(0), "activation": "gelu"},
        "slices": {"channels": part(3), "in_gate": part(1), "out_gate": part(4), "skip": part(0)},
        "overlaps": {"channels": part(1), "in_gate": part(1), "out_gate": slice(n + 8, 2 * n + 8)},
        "arrays": {"channels": slice(1, None, 5), "activation": "sigmoid"}
        | dict.fromkeys(("in_gate", "out_gate", "skip", "bias")),
    }


every_block = pytest.mark.parametrize("block", blocks(8))
FUSED = ("mixer", *cpu_paths("mixer", every_set=True))
every_path = pytest.mark.parametrize(
    "path", [on_path(p) for p in ("xla", *FUSED, "sequence", *cpu_paths("depthwise"))]
)
on_a_cpu = pytest.mark.parametrize("path", [on_path(path) for path in FUSED[1:]])


def formula(x, kernel, regions, channels, in_gate=1, out_gate=1, skip=0, bias=0, activation=None):
    in_gate, out_gate, skip = (
        x[..., a] if isinstance(a, slice) else a for a in (in_gate, out_gate, skip)
    )
    inputs, z = in_gate * x[..., channels], bias
    for back in range(len(kernel)):
        counts = (np.roll(regions, back, -1) == regions) & (np.arange(x.shape[1]) >= back)
        z = z + counts[..., None] * jnp.roll(inputs, back, 1) * kernel[-1 - back]
    y = skip + out_gate * (getattr(jax.nn, activation)(z) if activation else z)
    return y * (regions != -1)[..., None]


def step_of(conv):
    def step(x, kernel, dy):
        y, pull = jax.vjp(conv, x, kernel)
        return y, pull(dy)

    return step


def problem(block, batch=2, length=19, n=8, window=4, dtype="float32"):
    """Static options, float operands and a cotangent, all rounded to the type."""
    rng, options = np.random.default_rng(length), blocks(n)[block]
    normal = lambda *shape: np.float32(rng.standard_normal(shape).astype(jnp.dtype(dtype)))
    values = {"x": normal(batch, length, 5 * n), "kernel": normal(window, n) / 2}
    for name in (name for name, value in options.items() if value is None):
        values[name] = normal(n) if name == "bias" else normal(batch, length, n)
    return {k: v for k, v in options.items() if v is not None}, values, normal(batch, length, n)


def gradients_of(conv, **options):
    def step(values, dy):
        y, pull = jax.vjp(lambda values: conv(**values, **options), values)
        return y, pull(dy)[0]

    return step


@every_block
@pytest.mark.parametrize(
    ("batch", "length", "n", "window", "dtype", "shares_labels"),
    [
        (2, 19, 8, 4, "float32", False),
        (3, 333, 520, 4, "bfloat16", False),
        (2, 70, 264, 3, "float32", True),
        (700, 2, 16, 4, "float16", False),
        (40, 500, 8, 4, "float32", False),  # enough tokens for several rounds backward
        (1, 41, 24, 2, "bfloat16", True),
        (2, 1, 8, 1, "float32", False),
    ],
)
@every_path
def test_values_and_gradients_with_nan_under_the_pad_label(
    path, batch, length, n, window, dtype, shares_labels, block
):
    options, values, dy = problem(block, batch, length, n, window, dtype)
    steps = np.random.default_rng(0).random((1 if shares_labels else batch, length)) < 0.2
    regions = steps.cumsum(1) % 4 - 1 if length > 2 else -steps.astype(int)
    with jax.numpy_rank_promotion("allow"):
        wanted = jax.jit(gradients_of(formula, regions=regions, **options))(values, dy)

    poison = lambda a: np.where((regions == -1)[..., None], np.nan, a).astype(jnp.dtype(dtype))
    values = {name: poison(a) if a.ndim == 3 else a for name, a in values.items()}
    options |= {"regions": regions, "pad_label": -1, "implementation": implementation(path)}
    y, gradients = run_on(path, gradients_of(rr.causal_conv1d, **options), values, poison(dy))
    assert all(gradients[name].dtype == a.dtype for name, a in values.items())
    assert_trees_close(jax.tree.map(lambda a: a.astype(dtype), (y, gradients)), wanted)
    assert not np.float32(y)[np.broadcast_to(regions == -1, y.shape[:2])].any()


@every_block
@pytest.mark.parametrize(
    ("batch", "length", "n", "window", "dtype"),
    [(2, 700, 13, 9, "float64"), (1, 20, 2101, 32, "bfloat16"), (3, 5, 9, 7, "float16")],
)
@on_a_cpu
def test_a_cpu_fuses_any_window_width_and_type(path, batch, length, n, window, dtype, block):
    with jax.enable_x64(dtype == "float64"):
        test_values_and_gradients_with_nan_under_the_pad_label(
            path, batch, length, n, window, dtype, False, block
        )


@every_block
@every_path
def test_a_document_changes_no_bit_of_another(path, block):
    options, values, dy = problem(block, dtype="bfloat16")
    options |= {"regions": REGIONS, "implementation": implementation(path)}
    inside = (REGIONS == 2) | (REGIONS == 5)

    def with_value(value):
        spoil = lambda a: np.where(inside[..., None], value, a).astype(jnp.bfloat16)
        return {name: spoil(a) if a.ndim == 3 else a for name, a in values.items()}, spoil(dy)

    step = compile_on(path, gradients_of(rr.causal_conv1d, **options), *with_value(1))
    clean = jax.tree.leaves(step(*with_value(1)))
    for value in (np.nan, np.inf):
        for result, wanted in zip(jax.tree.leaves(step(*with_value(value))), clean, strict=True):
            if result.ndim == 3:
                assert_same_bits(result[~inside], wanted[~inside])


@needs_gpu
@every_block
@pytest.mark.parametrize("rate", [0.2, 0.01], ids=["short documents", "long documents"])
@pytest.mark.parametrize(("window", "dtype"), [(4, "bfloat16"), (3, "float32"), (2, "float16")])
def test_a_large_call_gives_the_bits_of_small_ones(window, dtype, rate, block):
    """Over 6 million values go through rings, and fewer directly."""
    options, values, dy = problem(block, 2, 1031, 264, window, dtype)
    values = {name: a.astype(dtype) if a.ndim == 3 else a for name, a in values.items()}
    regions = (np.random.default_rng(0).random((2, 1031)) < rate).cumsum(1) % 4 - 1
    options |= {"pad_label": -1, "implementation": implementation("mixer")}

    def repeated(times, values, dy):
        step = gradients_of(rr.causal_conv1d, regions=regions.repeat(times, 0), **options)
        results = step(
            *jax.tree.map(lambda a: a.repeat(times, 0) if a.ndim == 3 else a, (values, dy))
        )
        return jax.tree.map(lambda a: a[times - 1 :: times] if a.ndim == 3 else a / times, results)

    small, large = (
        run_on("mixer", partial(repeated, n), values, dy.astype(dtype)) for n in (1, 13)
    )
    for result, wanted in zip(jax.tree.leaves(large), jax.tree.leaves(small), strict=True):
        (assert_same_bits if result.ndim == 3 else assert_trees_close)(result, wanted)


@every_path
def test_gradients_of_float32_parameters_are_not_rounded(path):
    """bfloat16 has no 301."""
    conv = partial(rr.causal_conv1d, implementation=implementation(path))
    values = {"x": jnp.ones((1, 301, 8), "bfloat16"), "kernel": jnp.ones((2, 8)), "bias": KERNEL[0]}
    _, gradients = run_on(path, gradients_of(conv), values, values["x"])
    assert gradients["kernel"][:, 0].tolist() == [300, 301] and (gradients["bias"] == 301).all()


@every_block
@pytest.mark.parametrize("path", [None, *map(on_path, ("mixer", *cpu_paths("mixer")))])
def test_transformations_agree_with_the_xla_path(path, block):
    options, values, _ = problem(block)

    def transformed(path, values):
        def loss(values):
            chosen = {"regions": REGIONS, "pad_label": -1, "implementation": implementation(path)}
            return jnp.sin(rr.causal_conv1d(**values, **options, **chosen)).sum()

        def mapped(f, name):
            return jax.vmap(lambda a: f(values | {name: a}))(
                jnp.stack([values[name], -values[name]])
            )

        norm = lambda values: sum(jnp.square(g).sum() for g in jax.grad(loss)(values).values())
        of_vmap = jax.grad(lambda k: mapped(lambda v: loss(v | {"kernel": k}), "x").sum())
        return (
            jax.jvp(loss, (values,), (values,)),
            jax.grad(norm)(values),
            mapped(jax.grad(loss), "x"),
            mapped(loss, "kernel"),
            of_vmap(values["kernel"]),
        )

    assert_trees_close(*(jax.jit(partial(transformed, p))(values) for p in (path, "xla")))


@needs_cuda_build
@pytest.mark.parametrize("block", ["mamba-2", "lfm2", "canon", "slices"])
def test_a_gpu_takes_one_call_each_way_and_cuts_nothing_out(block):
    options, values, dy = problem(block, n=256)
    step = gradients_of(rr.causal_conv1d, regions=REGIONS, **options)
    choices = rr.explain(step, values, dy, gpu="H100")
    assert [(c.kernel, c.direction) for c in choices] == [
        ("cuda:mixer", d) for d in ("forward", "backward")
    ]
    assert not re.search(r"stablehlo\.(slice|pad|multiply|add)\b", cuda_text(step, values, dy))


@needs_cuda_build
@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"n": 258}, "16 bytes"), ({"window": 5}, "at most 4 taps")],
)
def test_a_gpu_says_why_the_mixer_is_not_fused(changes, reason):
    options, values, _ = problem("lfm2", **{"n": 256} | changes)
    (choice,) = rr.explain(lambda values: rr.causal_conv1d(**values, **options), values, gpu="H100")
    assert choice.kernel != "cuda:mixer" and reason in choice.refusals["mixer"]


@needs_cpu
@pytest.mark.parametrize("block", ["mamba-2", "lfm2", "canon", "slices"])
def test_a_cpu_takes_one_call_each_way_and_cuts_nothing_out(block):
    options, values, dy = problem(block, n=64, window=9)
    step = gradients_of(rr.causal_conv1d, regions=REGIONS, **options)
    run_on(cpu_paths("mixer")[0], step, values, dy)
    text = jax.jit(step).lower(values, dy).as_text()
    assert text.count("custom_call") == 2
    assert not re.search(r"stablehlo\.(slice|pad|multiply|add)\b", text)


@pytest.mark.parametrize(
    "path", [on_path(path) for path in ("xla", *cpu_paths("depthwise"), *FUSED[1:])]
)
def test_nothing_passes_a_closed_relu(path):
    conv = partial(rr.causal_conv1d, activation="relu", implementation=implementation(path))
    values = {"x": -jnp.ones((1, 5, 8)), "kernel": jnp.ones((2, 8)), "bias": jnp.zeros(8)}
    _, gradients = run_on(path, gradients_of(conv), values, values["x"] * jnp.nan)
    assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@on_a_cpu
def test_a_plain_mixer_gives_the_bits_of_the_convolution(path, dtype):
    """So a stream equals the single call. Narrow blocks of channels are summed in another order."""
    x = np.random.default_rng(0).standard_normal((2, 19, 256)).astype(dtype)
    kernel = x[0, :4, None]
    options = {"regions": REGIONS, "bias": kernel[0, 0], "activation": "silu"}
    conv = partial(rr.causal_conv1d, **options, implementation=implementation(path))
    options |= {"implementation": implementation(path.replace("mixer", "depthwise"))}
    wanted = rr.region_conv(x, kernel, padding="CAUSAL", feature_group_count=256, **options)
    assert_same_bits(run_on(path, conv, x, kernel), wanted)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@on_a_cpu
def test_serving_gives_the_bits_of_training(path, dtype):
    options, values, _ = problem("slices", 1, 150, 72, dtype=dtype)
    x, kernel = values["x"][0].astype(dtype), values["kernel"] * 1.001
    options |= {"bias": kernel[0], "activation": "silu"}
    conv = partial(rr.causal_conv1d, **options, implementation=implementation(path))
    pool, family = jnp.zeros((1, 3, 72), dtype), implementation(path.replace("mixer", "update"))
    served, _ = rr.causal_conv1d_update(
        pool, x, kernel, [0], [0, len(x)], **options, implementation=family
    )
    assert_same_bits(run_on(path, conv, x, kernel), served)


@pytest.mark.parametrize(
    ("chunks", "copies", "dilation"),
    [((1, 1, 2, 15), 1, 1), ((7, 12), 1, 1), ((2, 17), 24000, 1), ((1, 4, 2, 12), 1, 3)],
    ids=str,
)
@pytest.mark.parametrize("path", [on_path(path) for path in FUSED])
def test_a_stream_hands_its_state_to_the_kernels(path, chunks, copies, dilation):
    """With many copies of the channels, the second chunk goes through a GPU's rings."""

    def streamed(path, x, kernel):
        state, outputs = rr.CausalState.empty(2, 4, 8 * copies, kernel_dilation=dilation), []
        for part, labels in zip(
            *(jnp.split(a, np.cumsum(chunks)[:-1], 1) for a in (x, REGIONS)), strict=True
        ):
            options = {"feature_group_count": 8 * copies, "activation": "silu", "pad_label": -1}
            options["kernel_dilation"] = dilation
            y, state = rr.causal_conv_step(
                state, part, kernel[:, None], labels, **options, implementation=implementation(path)
            )
            outputs.append(y)
        return jnp.concatenate(outputs, 1)

    operands = [np.tile(a, copies) for a in (X[..., :8], KERNEL, X[..., 8:16])]
    wanted = jax.jit(step_of(partial(streamed, "xla")))(*operands)
    assert_trees_close(run_on(path, step_of(partial(streamed, path)), *operands), wanted)


def test_the_result_has_the_type_of_x_and_gradients_those_of_the_parameters():
    conv = lambda x, kernel: rr.causal_conv1d(x, kernel[:, None], **blocks(8)["canon"])
    x = X.astype(jnp.bfloat16)
    y, (dx, dkernel) = jax.eval_shape(step_of(conv), x, KERNEL, x[..., :8])
    assert (y.dtype, dx.dtype, dkernel.dtype) == (x.dtype, x.dtype, KERNEL.dtype)


def test_lists_dilation_and_no_batch():
    y = rr.causal_conv1d([[1.0], [2], [4], [8]], [[1], [10]], kernel_dilation=2)
    assert y[:, 0].tolist() == [10, 20, 41, 82]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X[0, 0]}, "last axes must be tokens and channels"),
        ({"x": X.astype(int)}, "x is int"),
        ({"kernel": KERNEL.reshape(2, 2, 8)}, r"must be \(window, channels\)"),
        ({"kernel": KERNEL * 1j}, "kernel must hold real numbers"),
        ({"channels": None}, "Pass channels"),
        ({"channels": None, "kernel": np.ones((40, 4))}, "The window comes first"),
        ({"channels": (0, 8)}, "channels must be a slice"),
        ({"channels": slice(36, 44)}, "must lie within the 40 channels"),
        ({"in_gate": slice(9)}, "in_gate selects 9 of the 40 channels"),
        ({"skip": X}, r"skip has shape \(2, 19, 40\)"),
        ({"bias": KERNEL}, r"bias has shape \(4, 8\)"),
    ],
)
def test_errors(changes, message):
    with pytest.raises((TypeError, ValueError), match=f"^causal_conv1d: .*{message}"):
        rr.causal_conv1d(**{"x": X, "kernel": KERNEL, "channels": slice(8)} | changes)
