"""The ways to compute a workload: ours, and what a JAX user would write without us."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_rrconv as rr
from benchmarks import region_statistics
from benchmarks.workloads import Inputs, Mixer, Workload

# Beyond these a rival takes minutes to compile, or is plainly slower than another.
_MOST_UNROLLED_TAPS = 49
_MOST_LABEL_PASSES = 8
_MOST_ONE_HOT = 256

BATCH_AXES = Inputs(x=0, kernel=None, regions=0, residual=0)  # type: ignore[arg-type]


def move_channels(a: Inputs, source: int, destination: int) -> Inputs:
    move = partial(jnp.moveaxis, source=source, destination=destination)
    return a._replace(x=move(a.x), residual=jax.tree.map(move, a.residual))


def ours(w: Workload, a: Inputs, **options: Any) -> jax.Array:
    if w.statistic:
        return region_statistics.ours(w, a, **options)
    if w.is_matmul:
        return jax.vmap(lambda x: rr.conv1x1_matmul(x, a.kernel[0], **options))(a.x)
    if w.resampling == "max":
        options.pop("precision", None)
        options |= {"pool_window": w.window, "pool_strides": w.stride, "pool_padding": w.padding}
        return rr.region_pool(a.x, a.regions, **options)
    options |= {"bias": a.bias, "activation": w.activation}
    if w.mixer is not None:
        options.pop("precision", None)
        options |= {"split": w.mixer.split, "l2_norm": w.mixer.l2_norm}
        options |= {"kernel_dilation": w.dilation, "token_kernel": a.residual}
        return rr.causal_conv1d(a.x, a.kernel, a.regions, **options | w.mixer.slices())
    options |= {
        "strides": w.stride,
        "padding": w.padding,
        "kernel_dilation": w.dilation,
        "feature_group_count": w.group_count,
    }
    if w.residual:
        options["residual"] = a.residual
    if w.resampling == "transpose":
        steps = (slice(None, None, w.stride),) * len(w.window)
        regions = None if a.regions is None else a.regions[:, *steps]
        return rr.region_conv_transpose(a.x, a.kernel, regions, a.regions, **options)
    if w.is_quantized:
        return rr.quantized_conv(a.x, a.kernel, **options | w.scales)
    if w.pool is not None:
        return rr.conv_pool(a.x, a.kernel, pool_window=w.pool, **options)
    if a.regions is None or w.density is None:
        options |= {"normalize": w.normalize, "pad_label": w.pad_label}
        return rr.region_conv(a.x, a.kernel, a.regions, **options)
    if w.partial:
        return rr.partial_conv(a.x, a.kernel, a.regions, **options)[0]
    return rr.masked_conv(a.x, a.kernel, a.regions, **options)


def _max_pool(size: int, y: jax.Array) -> jax.Array:
    window = (1, *[size] * (y.ndim - 2), 1)
    return lax.reduce_window(y, -jnp.inf, lax.max, window, window, "VALID")


def reference(w: Workload, a: Inputs) -> jax.Array:
    """The XLA path on float32 or int8 inputs, which the test suite ties to NumPy references."""
    if w.is_quantized:
        return ours(w, a, implementation="xla")
    y = ours(w.but(pool=None), a, implementation="xla", precision="highest")
    if w.pool is None:
        return y
    # Rounding makes ties, and so decides where the gradient goes.
    info = jnp.finfo(w.dtype)
    return _max_pool(w.pool, lax.reduce_precision(y, info.nexp, info.nmant))


def _ours_by_example(w: Workload, a: Inputs) -> jax.Array:
    return jax.vmap(partial(ours, w), [BATCH_AXES])(a)


def _ours_channels_first(w: Workload, a: Inputs) -> jax.Array:
    if w.statistic:
        return ours(w, a, channel_axis=1)
    spatial = "DHW"[-len(w.window) :]
    return ours(w, a, dimension_numbers=(f"NC{spatial}", f"{spatial}IO", f"NC{spatial}"))


def _pads(w: Workload) -> list[tuple[int, int]]:
    extents = [(k - 1) * w.dilation + 1 for k in w.window]
    if w.padding == "CAUSAL":
        return [(extents[0] - 1, 0)]
    return lax.padtype_to_pads(w.shape[1:-1], extents, [w.stride] * len(extents), w.padding)


def _out_regions(w: Workload, a: Inputs) -> jax.Array:
    propagate = partial(rr.propagate_regions, strides=w.stride, kernel_dilation=w.dilation)
    return propagate(jnp.asarray(a.regions), w.window, padding=w.padding)


def _finish(w: Workload, a: Inputs, y: jax.Array) -> jax.Array:
    if a.residual is not None:
        y += a.residual
    if w.activation is not None and a.bias is not None:
        unit = w.scales["x_scale"] * w.scales["kernel_scale"] if w.is_quantized else 1
        y = getattr(jax.nn, w.activation)((y + a.bias) * unit)
    if w.is_quantized:
        y = jnp.clip(jnp.round(y / w.scales["out_scale"]), -128, 127)
    if w.density is not None and a.regions is not None:
        y = jnp.where(a.regions[..., None], y, 0)
    if w.pad_label is not None:
        y = jnp.where(_out_regions(w, a)[..., None] == w.pad_label, 0, y)
    y = y.astype(a.x.dtype)
    return y if w.pool is None else _max_pool(w.pool, y)


def _lax_conv(w: Workload, x: jax.Array, kernel: jax.Array) -> jax.Array:
    if w.is_matmul:
        return x @ kernel[0]
    rank = len(w.window)
    spatial = "DHW"[-rank:]
    numbers = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
    if w.resampling == "transpose":  # SAME
        pads = [((k + w.stride - 1) // 2, (k + w.stride - 2) // 2) for k in w.window]
        return lax.conv_general_dilated(
            x, kernel, [1] * rank, pads, [w.stride] * rank, None, numbers, w.group_count
        )
    return lax.conv_general_dilated(
        x, kernel, [w.stride] * rank, _pads(w), None, [w.dilation] * rank, numbers, w.group_count,
        preferred_element_type=jnp.int32 if x.dtype == jnp.int8 else None,
    )  # fmt: skip


def _ignoring_labels(w: Workload, a: Inputs) -> jax.Array:
    if w.statistic:
        return region_statistics.ignoring_labels(w, a)
    if w.resampling == "max":
        window, strides = (1, *w.window, 1), (1, *[w.stride] * len(w.window), 1)
        return jnp.asarray(lax.reduce_window(a.x, -jnp.inf, lax.max, window, strides, w.padding))
    if w.is_quantized:  # bfloat16 holds every int8, and works for any groups.
        sums = _lax_conv(w, a.x.astype(jnp.bfloat16), a.kernel.astype(jnp.bfloat16))
        return _finish(w, a, sums.astype(jnp.float32))
    if w.partial:
        valid = jnp.expand_dims(jnp.asarray(a.regions), -1)
        sums = _lax_conv(w, jnp.where(valid, a.x, 0), a.kernel)
        ones = jnp.ones((*w.window, 1, 1), a.x.dtype)
        counts = _lax_conv(w.but(groups=1), valid.astype(a.x.dtype), ones)
        scaled = sums * (ones.size / jnp.maximum(counts, 1))
        return _finish(w, a._replace(regions=counts[..., 0] > 0), scaled)
    return _finish(w.but(labels=None), a, _lax_conv(w, a.x, a.kernel))


def _integer_conv(w: Workload, a: Inputs) -> jax.Array:
    return _finish(w, a, _lax_conv(w, a.x, a.kernel).astype(jnp.float32))


def _conv_per_label(w: Workload, a: Inputs) -> jax.Array:
    if w.statistic:
        return region_statistics.by_label(w, a)
    masks = [jnp.expand_dims(jnp.asarray(a.regions) == label, -1) for label in range(w.label_count)]
    terms = [jnp.where(m, _lax_conv(w, jnp.where(m, a.x, 0), a.kernel), 0) for m in masks]
    return _finish(w, a, sum(terms[1:], terms[0]))


def _sum_over_taps(w: Workload, a: Inputs) -> Any:
    """Unrolled, or for large windows a rematerialised loop over unrolled kernel rows."""
    x = jnp.pad(a.x, [(0, 0), *_pads(w), (0, 0)])
    regions = None if w.labels is None else jnp.pad(jnp.asarray(a.regions), [(0, 0), *_pads(w)])
    out_regions = None if w.labels is None else _out_regions(w, a)
    wide = jnp.promote_types(x.dtype, jnp.float32)
    reaches = zip(x.shape[1:-1], w.window, strict=True)
    spans = [(size - 1 - (k - 1) * w.dilation) // w.stride * w.stride + 1 for size, k in reaches]

    def shift(array: jax.Array, tap: tuple[Any, ...]) -> jax.Array:
        for axis, (k, span) in enumerate(zip(tap, spans, strict=True), 1):
            if isinstance(k, int):
                array = lax.slice_in_dim(
                    array, k * w.dilation, k * w.dilation + span, w.stride, axis
                )
            else:
                array = lax.dynamic_slice_in_dim(array, k * w.dilation, span, axis)
                array = lax.slice_in_dim(array, 0, span, w.stride, axis)
        return array

    def term(tap: tuple[Any, ...]) -> jax.Array:
        values, weights = shift(x, tap), a.kernel[tap]
        if regions is not None:
            values = jnp.where(jnp.expand_dims(shift(regions, tap) == out_regions, -1), values, 0)
        if len(weights) == 1:  # depthwise, perhaps with a channel multiplier
            values = jnp.repeat(values, weights.shape[-1] // values.shape[-1], -1)
            return values.astype(wide) * weights[0].astype(wide)
        values = values.reshape(*values.shape[:-1], w.groups, -1)
        products = jnp.einsum(
            "...gi,igo->...go", values, weights.reshape(len(weights), w.groups, -1)
        )
        return products.reshape(*products.shape[:-2], -1).astype(wide)

    def row(k: Any) -> Any:
        return sum(term((k, *rest)) for rest in itertools.product(*map(range, w.window[1:])))

    if math.prod(w.window) <= _MOST_UNROLLED_TAPS:
        return sum(map(row, range(w.window[0])))
    step = lambda total, k: (total + jax.checkpoint(row)(k), None)
    zeros = jnp.zeros_like(jax.eval_shape(row, 0))
    return lax.scan(step, zeros, jnp.arange(w.window[0]))[0]


def _patch_product(w: Workload, a: Inputs) -> jax.Array:
    """A reshape and one matrix product."""
    rank, counts = len(w.window), [size // w.stride for size in w.shape[1:-1]]

    def patches(array: jax.Array) -> jax.Array:
        array = array[:, *(slice(count * w.stride) for count in counts)]
        array = array.reshape(len(array), *(n for count in counts for n in (count, w.stride)), -1)
        array = jnp.moveaxis(array, range(2, 2 * rank + 1, 2), range(rank + 1, 2 * rank + 1))
        return lax.collapse(array, rank + 1, -1)

    x = patches(a.x)
    if w.labels is not None:
        x = jnp.where(patches(jnp.asarray(a.regions)) == _out_regions(w, a)[..., None, None], x, 0)
    return _finish(w, a, lax.collapse(x, -2) @ lax.collapse(a.kernel, 0, -1))


def _unit_heads(y: jax.Array, head: int) -> jax.Array:
    heads = y.reshape(*y.shape[:-1], -1, head).astype(jnp.float32)
    heads *= lax.rsqrt(jnp.square(heads).sum(-1, keepdims=True) + 1e-6)
    return heads.reshape(y.shape).astype(y.dtype)


def _shifted_mixer(w: Workload, mixer: Mixer, a: Inputs) -> Any:
    cut = {name: a.x[..., channels] for name, channels in mixer.slices().items()}
    a, taps = a._replace(x=cut["channels"] * cut.get("in_gate", 1), residual=None), a.residual
    if taps is not None:  # a kernel with one row for each tap, which has all tokens' weights
        own = jnp.moveaxis(taps.repeat(mixer.width // taps.shape[-1], -1), -2, 0)
        a = a._replace(kernel=(own + a.kernel[:, :, None])[:, None])
    y = cut.get("skip", 0) + cut.get("out_gate", 1) * _shifted_sums(w.but(mixer=None), a)
    if mixer.split is None:
        return _unit_heads(y, mixer.l2_norm) if mixer.l2_norm else y
    pairs = zip(lax.split(y, mixer.split, y.ndim - 1), mixer.l2_norm, strict=True)
    return tuple(_unit_heads(part, head) if head else part for part, head in pairs)


def _shifted_sums(w: Workload, a: Inputs) -> jax.Array:
    if w.mixer is not None:
        return _shifted_mixer(w, w.mixer, a)
    sums = _sum_over_taps(w, a)
    if w.normalize is not None:
        taps = math.prod(w.window)
        weights = a.kernel if w.normalize == "weight" else jnp.full((*w.window, 1, 1), 1 / taps)
        ones = a._replace(x=jnp.ones_like(a.x[..., :1]), kernel=weights.sum(-2, keepdims=True))
        sums /= _sum_over_taps(w.but(groups=None), ones)
    return _finish(w, a, sums)


@dataclasses.dataclass(frozen=True)
class Contender:
    forward: Callable[[Workload, Inputs], jax.Array]
    applies: Callable[[Workload], bool] = lambda w: True
    rival: bool = False  # plain JAX
    same_answer: Callable[[Workload], bool] = lambda w: True
    trains: bool = True
    channels_first: bool = False
    by_example: bool = False  # whether each example gets its own gradients

    def on(self, w: Workload) -> "Contender":
        """For a channels-first workload, the form that takes and gives that layout."""
        if self.channels_first or not w.channels_first:
            return self

        def between_transposes(w: Workload, a: Inputs) -> jax.Array:
            return jnp.moveaxis(self.forward(w, move_channels(a, 1, -1)), -1, 1)

        forward = _ours_channels_first if self.forward is ours else between_transposes
        return dataclasses.replace(self, forward=forward, channels_first=True)


CONTENDERS = {
    "ours": Contender(ours),
    "native": Contender(lambda w, a: ours(w, a, implementation="native")),
    "xla": Contender(lambda w, a: ours(w, a, implementation="xla")),
    "vmap": Contender(_ours_by_example),
    "vmap-of-grad": Contender(ours, by_example=True),
    "channels-first": Contender(
        _ours_channels_first, lambda w: not (w.block or w.is_matmul or w.mixer), channels_first=True
    ),
    "shifted": Contender(
        _shifted_sums,
        lambda w: (
            not (w.resampling or w.statistic or w.has_patches)
            and (w.labels is not None or w.kernel_shape[-2] == 1)
        ),
        rival=True,
    ),
    "patches": Contender(_patch_product, lambda w: w.has_patches, rival=True),
    "per-label": Contender(
        _conv_per_label,
        lambda w: bool(w.labels == "noise" or w.statistic) and w.label_count <= _MOST_LABEL_PASSES,
        rival=True,
    ),
    "one-hot": Contender(
        region_statistics.by_product,
        lambda w: bool(w.statistic) and w.label_count <= _MOST_ONE_HOT,
        rival=True,
    ),
    "segment-sum": Contender(region_statistics.by_segment, lambda w: bool(w.statistic), rival=True),
    "lax": Contender(
        _ignoring_labels,
        lambda w: not (w.mixer or w.normalize),
        rival=True,
        same_answer=lambda w: w.labels is None,
    ),
    "lax-int8": Contender(_integer_conv, lambda w: w.is_quantized, rival=True),
    "lax-unmasked": Contender(
        lambda w, a: _ignoring_labels(w.but(density=None), a), lambda w: w.density == 1, rival=True
    ),
    "copy": Contender(lambda w, a: -a.x, same_answer=lambda w: False, trains=False),
}
