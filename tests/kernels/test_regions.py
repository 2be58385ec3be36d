"""Each path for statistics within regions, against NumPy in float64."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from jax_rrconv._src.backends import native
from jax_rrconv._src.core.epilogue import ACTIVATIONS
from tests.support.paths import (
    compile_on,
    cpu_paths,
    implementation,
    native_rows,
    needs_cuda_build,
    on_path,
    run_on,
)


@dataclasses.dataclass(frozen=True)
class Case:
    shape: tuple[int, int, int]  # (rows, positions, channels)
    count: int  # of the regions, of which the last is empty
    run: int  # the mean length of a run of one label
    dtype: str
    groups: int = 1
    first: bool = False  # whether the channels come first

    def labels(self):
        """Some are in no region, on either side."""
        rng, size = np.random.default_rng(1), self.shape[:2]
        drawn = rng.integers(-1, self.count - 1, size[0] * size[1] + 1, "int32")
        drawn[rng.random(len(drawn)) < 0.05] = rng.choice([self.count, 2**31 - 1, -(2**31)])
        return drawn[np.cumsum(rng.random(size) < 1 / self.run).reshape(size)]

    def values(self, seed, shape=None, integers=False):
        rng, shape = np.random.default_rng(seed), shape or self.shape
        values = rng.integers(-3, 4, shape) if integers else rng.standard_normal(shape) + 0.5
        return values.astype(jnp.dtype(self.dtype))

    def slots(self):
        """Each position's row in a table of all regions, which has one more for those in none."""
        labels, rows = self.labels(), np.arange(self.shape[0])[:, None]
        is_inside = (labels >= 0) & (labels < self.count)
        return np.where(is_inside, rows * self.count + labels, len(rows) * self.count)

    def reduced(self, x, ufunc=np.add, start=0.0):
        table = np.full((self.shape[0] * self.count + 1, x.shape[-1]), start)
        ufunc.at(table, self.slots(), np.float64(x))
        return table[:-1].reshape(self.shape[0], self.count, -1)

    def spread(self, table):
        return np.pad(np.float64(table).reshape(-1, table.shape[-1]), [(0, 1), (0, 0)])[
            self.slots()
        ]

    def layout(self, array):
        """To the case's own, or back."""
        return array.swapaxes(1, 2) if self.first else array

    def options(self, path):
        return {"channel_axis": 1 if self.first else -1, "implementation": implementation(path)}


CASES = {
    "few-positions": Case((3, 16, 2048), 4, 5, "bfloat16", 32),
    "wider-than-a-tile": Case((1, 9, 2100), 3, 3, "float32", 1),
    "long-runs": Case((2, 4500, 64), 5, 700, "bfloat16", 8),
    "short-runs": Case((2, 2049, 144), 33, 20, "float16", 144),
    "uneven-lanes": Case((1, 1100, 40), 7, 50, "float32", 4),
    "noise": Case((2, 3000, 24), 256, 1, "float32", 2),
    "one-channel": Case((2, 70001, 1), 9, 30, "float32"),
    "three-channels": Case((3, 2500, 3), 6, 4, "bfloat16", 3),
    "odd-channels": Case((2, 300, 135), 5, 9, "float16", 5),
    "many-regions": Case((2, 9000, 16), 3000, 2, "bfloat16", 2),
    "many-statistics": Case((2, 2500, 70), 1000, 2, "float32", 70),
    "many-long-regions": Case((2, 30000, 5), 257, 3000, "float32", 5),
    "one-position": Case((5, 1, 8), 2, 1, "float32"),
    "planes": Case((2, 2300, 42), 6, 60, "bfloat16", 6, first=True),
    "planes-of-many-regions": Case((2, 5000, 3), 700, 3, "float32", 1, first=True),
    "planes-of-large-regions": Case((1, 9000, 24), 5, 900, "float16", 2, first=True),
    "planes-of-small-regions": Case((2, 330, 135), 120, 2, "bfloat16", 5, first=True),
    "planes-of-single-positions": Case((2, 300, 44), 400, 1, "float32", 11, first=True),
    "float64": Case((2, 2100, 6), 4, 8, "float64", 2),
}
PATHS = ("xla", "regions", *cpu_paths("regions"))
ROWS = [on_path(path, case, name=name) for name, case in CASES.items() for path in PATHS[1:]]
ROWS += [on_path("xla", CASES[name], name=name) for name in ("uneven-lanes", "planes")]
ROWS += [
    on_path(path, CASES[name], name=name)
    for path in cpu_paths("regions", every_set=True)[len(PATHS) - 2 :]
    for name in ("odd-channels", "planes")
]
every_case = pytest.mark.parametrize(("path", "case"), ROWS)
native_cases = pytest.mark.parametrize(("path", "case"), native_rows(ROWS))
every_path = pytest.mark.parametrize("path", [on_path(path) for path in PATHS])


def reductions(path, case, x, values, labels):
    options = case.options(path)
    reduce = partial(rr.region_reduce, case.layout(x), labels, case.count, **options)
    spread = case.layout(rr.region_broadcast(values, labels, **options))
    return [*(reduce(reduction=name) for name in ("sum", "max", "min")), spread]


def reduction_operands(case):
    table = (case.shape[0], case.count, case.shape[2])
    return case.values(2, integers=True), case.values(3, table), case.labels()


@every_case
def test_reductions_and_the_broadcast_are_exact(path, case):
    x, values, labels = reduction_operands(case)
    with jax.enable_x64(case.dtype == "float64"):
        results = run_on(path, partial(reductions, path, case), x, values, labels)
    extremes = case.reduced(x, np.maximum, -np.inf), case.reduced(x, np.minimum, np.inf)
    wanted = case.reduced(x), *(np.nan_to_num(e, posinf=0, neginf=0) for e in extremes)
    for result, exact in zip(results, (*wanted, case.spread(values)), strict=True):
        np.testing.assert_array_equal(result, exact.astype(x.dtype))


def norm_step(path, case, options, values, dy, labels):
    def norm(values):
        arrays = {role: a if a.ndim == 1 else case.layout(a) for role, a in values.items()}
        given = arrays | options | case.options(path) | {"groups": case.groups}
        return case.layout(rr.region_norm(regions=labels, num_regions=case.count, **given))

    y, pull = jax.vjp(norm, values)
    return {"y": y, **pull(dy)[0]}


def norm_operands(case, roles=("x", "residual", "scale", "bias")):
    wide = dataclasses.replace(case, dtype="float64" if case.dtype == "float64" else "float32")
    values = {
        role: wide.values(i, case.shape[2:]) if role in ("scale", "bias") else case.values(i)
        for i, role in enumerate(roles)
    }
    return values, case.values(9), case.labels()


def norm_step_in_numpy(case, values, dy, activation=None, center=True, epsilon=1e-6):
    def mean(array):
        by_group = array.reshape(*array.shape[:2], case.groups, -1).mean(-1)
        sizes = np.maximum(case.reduced(np.ones((*array.shape[:2], 1))), 1)
        return case.spread(case.reduced(by_group) / sizes).repeat(array.shape[2] // case.groups, -1)

    values = {"scale": 1, "bias": 0, "residual": 0} | jax.tree.map(np.float64, values)
    inside = case.spread(np.ones((case.shape[0], case.count, 1)))
    x = values["x"] - center * mean(values["x"])
    inverse = (mean(x * x) + epsilon) ** -0.5
    z = x * inverse * values["scale"] + values["bias"] + values["residual"]
    with jax.enable_x64():
        activated = jax.jvp(ACTIVATIONS.get(activation, jnp.positive), (z,), (np.float64(dy),))
        y, dz = (inside * np.asarray(array) for array in activated)
    scaled, normed = dz * values["scale"], x * inverse
    dx = inverse * (scaled - center * mean(scaled) - normed * mean(scaled * normed))
    return {
        "y": y,
        "x": dx,
        "residual": dz,
        "scale": (dz * normed).sum((0, 1)),
        "bias": dz.sum((0, 1)),
    }


def assert_close(results, wanted, scale=1):
    """To the rounding of each result, and of sums in at least float32."""
    for role, result in results.items():
        sums = scale * 50 * jnp.finfo(jnp.promote_types(result.dtype, "float32")).eps
        tolerances = float(jnp.finfo(result.dtype).eps), sums * abs(wanted[role]).max()
        np.testing.assert_allclose(np.float64(result), wanted[role], *tolerances, err_msg=role)


def check_norm(path, case, operands, **options):
    with jax.enable_x64(case.dtype == "float64"):
        results = run_on(path, partial(norm_step, path, case, options), *operands)
    assert_close(results, norm_step_in_numpy(case, *operands[:2], **options))


@every_case
def test_a_norm_and_its_gradients(path, case):
    check_norm(path, case, norm_operands(case), activation="silu", epsilon=1e-2)


@every_path
@pytest.mark.parametrize(
    ("roles", "options"),
    [
        (["x"], {}),
        (["x", "residual"], {"center": False}),
        (["x", "scale"], {"activation": "relu"}),
        (["x", "bias"], {"activation": "gelu_exact", "center": False}),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["uneven-lanes", "planes"])
def test_the_options_of_a_norm(path, name, roles, options):
    check_norm(path, CASES[name], norm_operands(CASES[name], roles), **options)


@every_path
@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("hazard", ["a large mean", "an outlier first", "no spread"])
def test_the_variance_loses_no_digits(path, hazard, groups):
    case = Case((1, 20000, 8), 3, 4000, "float32", groups)
    values, dy, labels = norm_operands(case, ["x"])
    if hazard == "an outlier first":
        values["x"][0, np.flatnonzero(np.diff(labels[0], prepend=9))] = 1e4
    else:
        values["x"] = values["x"] * (hazard == "a large mean") + np.float32(10000.1)
    results = run_on(path, partial(norm_step, path, case, {}), values, dy, labels)
    wanted = norm_step_in_numpy(case, values, dy)
    np.testing.assert_allclose(results["y"], wanted["y"], 1e-5, 1e-5)
    assert_close({"x": results["x"]}, wanted)


@native_cases
def test_nan_changes_no_bit_of_another_region(path, case):
    """This also shows that two runs give the same bits."""
    (values, dy, labels), table = norm_operands(case), reduction_operands(case)[1]
    spoiled, outside = labels == 0, (labels < 0) | (labels >= case.count)

    def both(values, dy, labels):
        step = norm_step(path, case, {"activation": "gelu"}, values, dy, labels)
        return step, reductions(path, case, values["x"], table, labels)[:3]

    def with_nan(where):
        spoil = lambda a: a if a.ndim == 1 else np.where(where[..., None], a.dtype.type("nan"), a)
        return jax.device_get(run(*jax.tree.map(spoil, (values, dy)), labels))

    with jax.enable_x64(case.dtype == "float64"):
        run = compile_on(path, both, values, dy, labels)
        clean, padded, (step, tables) = map(with_nan, (labels != labels, outside, spoiled))
    jax.tree.map(np.testing.assert_array_equal, padded, clean)
    for role in "y", "x", "residual":
        np.testing.assert_array_equal(step[role][~spoiled], clean[0][role][~spoiled])
    for result, wanted in zip(tables, clean[1], strict=True):
        np.testing.assert_array_equal(result[:, 1:], wanted[:, 1:])
        assert np.isnan(np.float32(result[spoiled.any(1), 0])).all()


@needs_cuda_build
@pytest.mark.parametrize("count", [4, 256, 100_000])
@pytest.mark.parametrize("shape", [(2, 2**20, 128), (64, 4096, 2048), (1, 2**24, 1)], ids=str)
def test_scratch_memory_is_bounded_on_a_gpu(shape, count):
    x, labels = jax.ShapeDtypeStruct(shape, "bfloat16"), jax.ShapeDtypeStruct(shape[:2], "int32")
    count = min(count, shape[1] // 8)
    norm = lambda x, labels: rr.region_norm(x, labels, count, groups=1).sum()
    choices = rr.explain(jax.value_and_grad(norm), x, labels, gpu="H100")
    assert [choice.kernel for choice in choices] == ["cuda:regions"] * 2
    assert all(0 < choice.scratch_bytes <= 2 * x.size + (64 << 20) for choice in choices)


@pytest.mark.parametrize("path", [on_path(path) for path in PATHS[1:]])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": "median"}, "median is no step"),
        ({"later": True}, "other attributes"),
        ({"labels": np.zeros((1, 5), "int32")}, "regions has a shape"),
        ({"sizes": (1, 3)}, "sizes has a shape"),
        ({"scratch": (1,)}, "scratch is too small"),
    ],
)
def test_a_malformed_call_is_refused(path, change, message):
    call = {"labels": np.zeros((1, 4), "int32"), "sizes": (1, 2), "scratch": (4096,), "step": "sum"}
    call |= change
    types = ((1, 2, 8), "float32"), (call.pop("sizes"), "int32"), (call.pop("scratch"), "uint8")
    run = jax.ffi.ffi_call(native.STATISTIC_TARGET, [jax.ShapeDtypeStruct(*t) for t in types])
    operands = np.ones((1, 4, 8), "float32"), call.pop("labels")
    call |= {"roles": "x regions values sizes scratch", "channels_first": False, "family": path}
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.block_until_ready(run(*operands, **call))
