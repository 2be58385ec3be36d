"""The handlers refuse a malformed custom call, and still run the format that was released."""

import jax
import numpy as np
import pytest

import jax_rrconv as rr
from jax_rrconv._src.backends import native
from tests.support.paths import ON_CPU, ON_GPU, cpu_paths, needs_cpu, on_path

pytestmark = [
    pytest.mark.skipif(not (ON_CPU or ON_GPU), reason="needs native kernels"),
    pytest.mark.cpu_kernels,
]

VALUES, LABELS = np.ones((1, 1, 1, 1, 4, 2, 1), np.float32), np.zeros((1, 1, 1, 1, 4), np.int32)
OPERANDS = {"x": VALUES, "kernel": np.ones((1, 1, 1, 2, 1, 2, 1), np.float32)}
RESULTS = {"y": VALUES, "scratch": np.zeros(1 << 16, np.uint8)}
ATTRIBUTES = {
    "direction": "forward",
    "activation": "",
    "family": "",
    "strides": [1, 1, 1],
    "dilation": [1, 1, 1],
    "padding": [0, 0, 1],
    "pad_label": [],
}


def call(operands=None, results=None, **attributes):
    """A valid call with some changes. None removes an entry."""
    present = lambda entries: {name: v for name, v in entries.items() if v is not None}
    operands, results = present(OPERANDS | (operands or {})), present(RESULTS | (results or {}))
    attributes = present(ATTRIBUTES | {"roles": " ".join([*operands, *results])} | attributes)
    attributes = {
        name: np.array(v, np.int64) if isinstance(v, list) else v for name, v in attributes.items()
    }
    types = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in results.values()]
    return np.asarray(jax.ffi.ffi_call(native.TARGET, types)(*operands.values(), **attributes)[0])


def test_a_call_without_the_optional_attributes():
    labels = np.array([0, 0, 1, 1], np.int32).reshape(LABELS.shape)
    assert call()[..., 0, 0].ravel().tolist() == [1, 2, 2, 2]
    y = call({"regions": labels, "out_regions": labels})
    assert y[..., 0, 0].ravel().tolist() == [1, 2, 1, 2]


@pytest.mark.parametrize(
    "path",
    [on_path(p) for p in ("sequence", "tiny", "strip", "general", *cpu_paths("depthwise"))],
)
def test_each_image_of_a_set_may_have_its_own_bias(path):
    x, kernel = np.ones((1, 2, 1, 1, 4, 4, 1), "f"), np.ones((1, 1, 1, 2, 1, 4, 1), "f")
    bias = np.arange(8, dtype="f").reshape(1, 2, 4, 1)
    y = call({"x": x, "kernel": kernel, "bias": bias}, {"y": x}, family=path)
    np.testing.assert_array_equal(y[:, :, 0, 0, -1], bias + 2)


def test_a_compiled_call_is_planned_once():
    module, kernel = native.cpu if ON_CPU else native.cuda, np.ones((3, 1, 16), np.float32)
    conv = jax.jit(
        lambda x: rr.grouped_conv(x, kernel, feature_group_count=16, implementation="native")
    )
    before = module.plan_count()
    results = [conv(np.full((1237, 16), value, np.float32)) for value in (1, 2, 3)]
    assert [np.asarray(y)[2, 0] for y in results] == [3, 6, 9]
    assert module.plan_count() == before + 1


_POOL = {"pool": "max", "pool_input": [1, 1, 4], "pool_window": [1, 1, 1]}
_POOL |= {"pool_strides": [1, 1, 1], "pool_padding": [0, 0, 0]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"operands": {"kernel": None}}, "kernel is missing"),
        ({"operands": {"x": VALUES[0]}}, "must have 7 axes"),
        ({"operands": {"x": VALUES[..., :1, :]}}, "the shape of x disagrees"),
        ({"operands": {"x": VALUES[:, :0]}}, "each axis of x must have 1 to"),
        ({"operands": {"x": VALUES.astype(np.int32)}}, "unexpected value type"),
        ({"operands": {"x": VALUES.astype(np.float16)}}, "kernel must be float16"),
        ({"operands": {"x": VALUES.astype(np.int8)}}, "int8 needs scale"),
        ({"operands": {"x": VALUES.repeat(2, 1)}}, "the shape of y disagrees"),
        ({"operands": {"dy": VALUES}}, "forward takes no dy"),
        ({"operands": {"bias": np.ones(2, np.float32)}}, "the shape of bias disagrees"),
        ({"operands": {"residual": VALUES[..., :3, :, :]}}, "the shape of residual disagrees"),
        ({"operands": {"regions": LABELS}}, "regions and out_regions come together"),
        ({"operands": {"regions": LABELS[..., :3], "out_regions": LABELS}}, "shape of regions"),
        ({"operands": {"regions": LABELS, "out_regions": LABELS > 0}}, "out_regions must be int32"),
        ({"results": {"y": VALUES[..., :1, :]}}, "the shape of y disagrees"),
        ({"results": {"y": VALUES.astype(np.float16)}}, "y must be float32"),
        ({"results": {"winners": VALUES.astype(np.uint8)}}, "winners needs max pooling"),
        ({"results": {"winners": LABELS.astype(np.uint8)}, **_POOL}, "shape of winners disagrees"),
        ({"roles": "x y kernel scratch"}, "roles must name each operand"),
        ({"roles": "x x y scratch"}, "roles must name each operand"),
        ({"roles": "x kernel y"}, "roles must name each operand"),
        ({"roles": "x kernel y scratch dx"}, "roles must name each operand"),
        ({"roles": None}, "roles is missing"),
        ({"direction": "sideways"}, "unexpected direction 'sideways'"),
        ({"activation": "tanh"}, "unexpected activation 'tanh'"),
        ({"precision": "low"}, "unexpected precision 'low'"),
        ({"family": "unheard-of"}, "kernel takes this call"),
        ({"strides": [1, 1]}, "must have 3 entries each"),
        ({"strides": [1, 1, 0]}, "must be from 1 to 2"),
        ({"strides": [1, 1, 2**30]}, "a padded spatial axis must have at most"),
        ({"strides": "1"}, "strides is missing or has the wrong type"),
        ({"dilation": [1, 1, 2**32 + 1]}, "must be from 1 to 2"),
        ({"padding": [0, 0, -(2**63)]}, "the padding must be at most"),
        ({"pad_label": [0]}, "pad_label is one label, given labels"),
        ({"pool": "max"}, "come with pool"),
        (_POOL | {"pool_window": [2**30] * 3}, "at most 2"),
        ({"novelty": "1"}, "an attribute that this release does not know"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_call_is_an_error(changes, message):
    call()  # whose plan a malformed call must not get
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call(**changes)


def test_too_little_scratch_memory_is_never_overrun():
    """The GPU has a family that needs none."""
    if ON_GPU:
        np.testing.assert_array_equal(call(results={"scratch": None}), call())
    else:
        with pytest.raises(jax.errors.JaxRuntimeError, match="more scratch memory"):
            call(results={"scratch": None})


def mixer_backward(scratch_bytes, **attributes):
    """The kernel gradient of 500 tokens of ones, which would be split into runs."""
    x, kernel = np.ones((1, 500, 2), np.float32), np.ones((2, 2), np.float32)
    types = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (x, kernel)]
    types.append(jax.ShapeDtypeStruct((scratch_bytes,), np.uint8))
    attributes = {"activation": "", "family": "", "pad_label": np.zeros(0, np.int64)} | attributes
    attributes |= {"roles": "x kernel dy dx dkernel scratch", "offsets": np.int64([0, -1, -1, -1])}
    return np.asarray(jax.ffi.ffi_call(native.MIXER_TARGET, types)(x, kernel, x, **attributes)[1])


@needs_cpu
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scratch_bytes": 23}, "scratch is too small"),
        ({"family": "mixer-z80"}, "has no family mixer-z80"),
        ({"novelty": "1"}, "an attribute that this release does not know"),
    ],
)
def test_a_cpu_mixer_needs_scratch_for_one_run_and_known_attributes(changes, message):
    assert mixer_backward(24).tolist() == [[499, 499], [500, 500]]
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        mixer_backward(**{"scratch_bytes": 24} | changes)
