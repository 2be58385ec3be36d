"""causal_conv_step equals one CAUSAL call, however the stream is cut."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jax_rrconv as rr
from jax_rrconv._src.api.streaming import _unused_label
from tests.support.paths import cpu_paths, implementation, on_path, run_on
from tests.support.tolerance import assert_same_bits, assert_trees_close

LENGTH, CHANNELS, TAPS = 128, 12, 4
PATHS = ("xla", "general", "sequence", "strip", *cpu_paths("depthwise"))


def problem(groups=CHANNELS, dtype="float32", taps=TAPS):
    """Boundaries lie on the edges of chunks and inside them, and labels come back."""
    rng = np.random.default_rng(0)
    x = rng.integers(-3, 4, (2, LENGTH, CHANNELS)).astype(jnp.dtype(dtype))
    kernel = rng.integers(-3, 4, (taps, CHANNELS // groups, CHANNELS)).astype(x.dtype)
    first = np.repeat([0, 1, 2, -1, 0, 3], [2, 1, 61, 1, 60, 3])
    return x, kernel, np.stack([first, rng.integers(-1, 3, LENGTH)]).astype(np.int32)


def stream(x, kernel, regions, chunk, **options):
    dilation = options.get("kernel_dilation", 1)
    state = rr.CausalState.empty(
        x.shape[:-2], len(kernel), x.shape[-1], kernel_dilation=dilation, dtype=x.dtype
    )
    axis = x.ndim - 2
    cut = lambda a: jnp.moveaxis(
        a.reshape(*a.shape[:axis], -1, chunk, *a.shape[axis + 1 :]), axis, 0
    )

    def step(state, inputs):
        return rr.causal_conv_step(state, inputs[0], kernel, inputs[1], **options)[::-1]

    _, y = jax.lax.scan(step, state, jax.tree.map(cut, (x, regions)))
    return jnp.moveaxis(y, 0, axis).reshape(*x.shape[:-1], -1)


def whole(x, kernel, regions, **options):
    return rr.region_conv(x, kernel, regions, padding="CAUSAL", **options)


def with_gradients(conv, x, kernel, regions):
    y, pull = jax.vjp(lambda x, kernel: conv(x, kernel, regions), x, kernel)
    return y, pull(x[:, ::-1])


@pytest.mark.parametrize("dilation", [1, 3])
@pytest.mark.parametrize("chunk", [1, 2, 64])
@pytest.mark.parametrize("path", [on_path(path) for path in PATHS])
def test_chunks_equal_the_single_call(path, chunk, dilation):
    options = {"feature_group_count": CHANNELS, "kernel_dilation": dilation, "pad_label": -1}
    streamed = partial(stream, chunk=chunk, implementation=implementation(path), **options)
    results = run_on(path, partial(with_gradients, streamed), *problem())
    wanted = jax.jit(partial(with_gradients, partial(whole, implementation="xla", **options)))
    jax.tree.map(np.testing.assert_array_equal, results, wanted(*problem()))


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "silu", "bias": np.linspace(-1, 1, CHANNELS, dtype=np.float32)},
        {"normalize": "count"},
        {"normalize": "weight", "pad_label": 0},
        {"feature_group_count": 3},
        {"feature_group_count": 1, "kernel_dilation": 50},
        {"taps": 1},
        {"dtype": "bfloat16"},
    ],
    ids=lambda options: "-".join(options),
)
def test_options(options):
    options = {"feature_group_count": CHANNELS} | options
    own = {name: options.pop(name) for name in ("taps", "dtype") if name in options}
    x, kernel, regions = problem(options["feature_group_count"], **own)
    operands = x, abs(kernel) if options.get("normalize") == "weight" else kernel, regions
    y = jax.jit(partial(stream, chunk=2, **options))(*operands)
    assert y.dtype == operands[0].dtype
    assert_trees_close(y.astype(float), whole(*operands, **options).astype(float))


def test_uneven_chunks_with_a_residual_and_no_labels_or_batch():
    x, kernel, _ = problem(groups=1)
    x, state, outputs = x[0], rr.CausalState.empty((), TAPS, CHANNELS), []
    for chunk in np.split(x, [100, 100, 101, 103]):
        y, state = rr.causal_conv_step(state, chunk, kernel, residual=chunk)
        outputs.append(y)
    wanted = rr.grouped_conv(x, kernel, residual=x, padding="CAUSAL")
    np.testing.assert_array_equal(np.concatenate(outputs), wanted)


@pytest.mark.parametrize("labels", [[0, 1, 2], [3, 0, 1], [-(2**31), 2**31 - 1, -1]])
def test_no_label_matches_the_slots_before_the_start(labels):
    state = rr.CausalState.empty((), 4, 1)
    y, _ = rr.causal_conv_step(
        state, np.ones((3, 1)), np.ones((4, 1, 1)), labels, normalize="count"
    )
    assert y.ravel().tolist() == [4, 4, 4]


def test_empty_slots_take_a_label_that_the_chunk_lacks():
    edges = np.array([-(2**31), 1 - 2**31, -1, 0, 1, 2**31 - 2, 2**31 - 1], np.int32)
    rows = edges[np.indices((len(edges),) * 5).reshape(5, -1).T]
    assert (np.asarray(_unused_label(jnp.asarray(rows))) != rows).all()


def test_decoding_does_not_sort():
    x, kernel, regions = problem(groups=1)
    operands = rr.CausalState.empty(2, TAPS, CHANNELS), x[:, :1], kernel, regions[:, :1]
    assert "stablehlo.sort" not in jax.jit(rr.causal_conv_step).lower(*operands).as_text()


def test_a_long_history_takes_no_quadratic_work():
    length = 2**19
    state = rr.CausalState.empty((), 2, 1, kernel_dilation=length)
    x = np.ones((length + 1, 1), np.float32)
    y, _ = rr.causal_conv_step(state, x, np.ones((2, 1, 1)), kernel_dilation=length)
    assert y.sum() == length + 2 and y[-1] == 2


@pytest.mark.parametrize(
    ("dtype", "pad_label"), [(bool, True), (np.int8, -128), (np.uint32, 2**32 - 1), (np.int64, 7)]
)
def test_label_types(dtype, pad_label):
    x, kernel, regions = problem(groups=1)
    regions = np.where(regions == 0, pad_label, regions == 1).astype(dtype)
    y = stream(x, kernel, regions, 2, pad_label=pad_label)
    np.testing.assert_array_equal(y, whole(x, kernel, regions, pad_label=pad_label))


def test_a_reset_row_forgets_everything_and_the_others_nothing():
    x, kernel, _ = problem(groups=1)
    empty = rr.CausalState.empty(2, TAPS, CHANNELS)
    step = partial(rr.causal_conv_step, kernel=kernel, normalize="count")
    _, state = step(empty, np.stack([np.full_like(x[0], np.nan), x[1]]))
    y, _ = jax.jit(step)(state, x, reset=jnp.array([True, False]))
    assert_same_bits(y[0], jax.jit(step)(empty, x)[0][0])
    assert_same_bits(y[1], jax.jit(step)(state, x)[0][1])
    jax.tree.map(np.testing.assert_array_equal, state.reset([True, True]), empty)


def test_nan_in_one_document_stays_there():
    x, kernel, regions = problem()
    run = jax.jit(partial(stream, chunk=2, feature_group_count=CHANNELS))
    spoiled = run(np.where(regions[..., None] == 2, np.nan, x), kernel, regions)
    assert_same_bits(spoiled[regions != 2], run(x, kernel, regions)[regions != 2])


def test_vmap_and_second_derivatives():
    x, kernel, regions = problem()
    run = partial(stream, chunk=2, feature_group_count=CHANNELS, activation="sigmoid")
    assert_trees_close(jax.vmap(run, (0, None, 0))(x, kernel, regions), run(x, kernel, regions))
    with jax.enable_x64():
        operands = jnp.asarray(x[:, :6] / 3, "float64"), jnp.asarray(kernel / 3, "float64")
        check_grads(jax.jit(partial(run, regions=regions[:, :6])), operands, order=2)


def test_an_implied_label_that_is_the_pad_label_gets_a_warning():
    x, kernel, _ = problem(groups=1)
    step = partial(rr.causal_conv_step, rr.CausalState.empty(2, TAPS, CHANNELS), x, kernel)
    with pytest.warns(UserWarning, match="label 0, which is the pad_label.*Pass") as caught:
        assert not step(pad_label=0)[0].any()
    assert caught[0].filename == __file__
    assert step(pad_label=-1)[0].any()


@jax.jit(static_argnames="pad_label")
def _sum_of_three(state, x, **options):
    y, state = rr.causal_conv_step(state, x[..., None], jnp.ones((3, 1, 1)), **options)
    return y[..., 0], state


@pytest.mark.parametrize(
    "chunks",
    [[([1, 2, np.nan], 2), ([4], 1)], [([1, 2], 2), ([np.nan], 0), ([4], 1)]],
    ids=["right-padded", "sits-out"],
)
def test_tokens_past_a_length_take_no_place(chunks):
    state = rr.CausalState.empty((), 3, 1)
    for x, length in chunks:
        y, state = _sum_of_three(state, np.float32(x), lengths=length)
        assert (y[length:] == 0).all()
    assert y[-1] == 7


def test_positions_continue_a_document_across_chunks():
    x, state = 2.0 ** np.arange(8, dtype=np.float32), rr.CausalState.empty((), 3, 1)
    first, state = _sum_of_three(state, x[:4], positions=np.array([0, 1, 0, 1]))
    second, state = _sum_of_three(state, x[4:], positions=np.array([2, 3, 0, 1]), pad_label=0)
    assert [*first, *second] == [1, 3, 4, 12, 28, 56, 64, 192]
    assert _sum_of_three(state, x[:1])[0] == 193  # no labels: the last document goes on


@pytest.mark.parametrize("labelled_by", ["regions", "positions"])
def test_rows_that_advance_by_different_amounts(labelled_by):
    x, kernel, _ = problem()
    rng, size, steps = np.random.default_rng(1), 5, 16
    positions = rng.choice([-1, 0, 1], x.shape[:-1], p=[0.2, 0.2, 0.6])
    regions = np.where(positions < 0, -1, (positions == 0).cumsum(-1))
    labels = {"regions": regions, "positions": positions}[labelled_by]
    lengths = rng.integers(size + 1, size=(steps, 2))
    indices = (lengths.cumsum(0) - lengths)[..., None] + np.arange(size)
    consumed, rows = np.arange(size) < lengths[..., None], np.arange(2)[:, None]
    options = {"feature_group_count": CHANNELS, "kernel_dilation": 2, "pad_label": -1}

    def streamed(x, kernel):
        def step(state, a):
            chunk = rr.causal_conv_step(
                state, a[0], kernel, lengths=a[1], **{labelled_by: a[2]}, **options
            )
            return chunk[::-1]

        chunks = jnp.where(consumed[..., None], x[rows, indices], np.nan)
        state = rr.CausalState.empty(2, TAPS, CHANNELS, kernel_dilation=2)
        return jax.lax.scan(step, state, (chunks, lengths, labels[rows, indices]))[1]

    def joined(x, kernel):
        return jnp.where(
            consumed[..., None], whole(x, kernel, regions, **options)[rows, indices], 0
        )

    def results(conv):
        y, pull = jax.vjp(conv, x, kernel)
        return y, pull(y + 1)

    jax.tree.map(
        np.testing.assert_array_equal, *jax.jit(lambda: (results(streamed), results(joined)))()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [1, 2]}, r"lengths has shape \(2,\)"),
        ({"lengths": 3}, "from 0 to the chunk's 2 tokens"),
        ({"lengths": 1.0}, "lengths must hold integers"),
        ({"positions": [0]}, r"positions has shape \(1,\)"),
        ({"positions": [0, 1], "regions": [0, 0]}, "pass one of them"),
    ],
)
def test_bad_lengths_and_positions(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        _sum_of_three.__wrapped__(rr.CausalState.empty((), 3, 1), np.ones(2), **options)


def test_a_wider_state_leaves_the_type_of_the_result():
    x, kernel, _ = problem(groups=1, dtype="bfloat16")
    y, state = rr.causal_conv_step(rr.CausalState.empty(2, TAPS, CHANNELS), x, kernel)
    assert (y.dtype, state.values.dtype) == (jnp.bfloat16, jnp.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state": None}, "state must come from CausalState.empty"),
        ({"kernel_dilation": 2}, r"shape \(2, 3, 12\).*kernel_dilation=2 need \(2, 6, 12\)"),
        ({"x": np.ones((2, CHANNELS))}, r"x of shape \(2, 12\).* need \(3, 12\)"),
        ({"kernel": np.ones((3, 3, 12, 12)), "x": np.ones((2, 4, 4, 12))}, r"need \(2, 2, 4, 12\)"),
        ({"regions": [0.5] * LENGTH}, "regions must hold integer or bool labels"),
        ({"regions": [0, 1]}, r"regions has shape \(2,\).*\(2, 128\)"),
        ({"regions": np.full(LENGTH, 2**40)}, "need 64 bits"),
        ({"reset": [0, 1]}, "reset must hold one bool for each stream"),
        ({"reset": [True]}, r"reset has shape \(1,\)"),
        ({"state": rr.CausalState.empty(2, 4, 12, dtype="float16")}, "would round x"),
    ],
)
def test_errors(changes, message):
    x, kernel, _ = problem(groups=1)
    arguments = {"state": rr.CausalState.empty(2, TAPS, CHANNELS), "x": x, "kernel": kernel}
    with pytest.raises((TypeError, ValueError), match=f"causal_conv_step: .*{message}"):
        rr.causal_conv_step(**arguments | changes)
