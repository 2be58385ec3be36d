"""Under per_item, ordinary layers reach the fused kernels, and nothing is scattered."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_rrconv as rr
from jax_rrconv._src.core.compat import inner_jaxprs
from jax_rrconv._src.transforms import interpreter
from tests.items.separate import attend, check, conv, normal, pool, weights

nn = pytest.importorskip("flax.linen", exc_type=ImportError)
KERNEL, VECTOR = weights(3, 3, 4, 4), weights(1, 1, 4)
PACKED = rr.pack(normal((8, 12, 4)), (1, 16, 16), max_items=2, align=4, gap=2, multiple_of=4)


@pytest.fixture
def steps(monkeypatch):
    """A function that gives the steps that run on the canvas."""
    seen, apply = [], interpreter._apply
    monkeypatch.setattr(interpreter, "_apply", lambda *args: seen.append(args[1]) or apply(*args))

    def of(fn):
        with jax.numpy_rank_promotion("allow"):
            jax.eval_shape(rr.per_item(fn), PACKED)
        return [step for step in seen if not step.outputs[0].is_shared]

    return of


def layer(module, x):
    variables = module.init(jax.random.key(0), jnp.ones((1, 4, 4, 4)))
    return module.apply(jax.tree.map(lambda a: a + 0.5, variables), x[None])[0]


def names(steps):
    return [
        s.name
        for s in steps
        if s.name not in ("reshape", "squeeze", "broadcast_in_dim", "transpose")
    ]


@pytest.mark.parametrize(
    "activation", ["relu", "relu6", "sigmoid", "silu", "hard_swish", "gelu", "gelu_exact"]
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_residual_block_is_one_convolution(steps, activation, dtype):
    activate = getattr(jax.nn, activation, lambda x: jax.nn.gelu(x, approximate=False))

    def block(x):
        x = x.astype(dtype)
        y = nn.Conv(4, (3, 3), dtype=dtype), nn.BatchNorm(True, dtype=dtype)
        return activate(x + layer(nn.Sequential(y), x))

    found = steps(block)
    assert names(found) == ["convert_element_type"] * (dtype != jnp.float32) + [
        "conv_general_dilated"
    ]
    (fused,) = (step.params for step in found if "links" in step.params)
    assert (fused["links"], fused["activation"]) == (
        ["add", "sub", "mul", "add", "residual"],
        activation,
    )


def by_channels_first(x):
    y = x.transpose(2, 0, 1).reshape(2, -1)
    y = (y - y.mean(1, keepdims=True)) / jnp.sqrt(y.var(1, keepdims=True) + 1e-3)
    return y.reshape(4, *x.shape[:2]) * VECTOR.reshape(4, 1, 1)


def as_keras_does(x):
    mean = x.mean((0, 1), keepdims=True)
    factor = lax.rsqrt(jnp.square(x).mean((0, 1), keepdims=True) - jnp.square(mean) + 1e-3) * VECTOR
    return x * factor + (-mean * factor + VECTOR)


NORMS = {
    "flax": (lambda x: layer(nn.GroupNorm(2), x), 2),
    "flax, two passes": (lambda x: layer(nn.InstanceNorm(use_fast_variance=False), x), 4),
    "channels first": (by_channels_first, 2),
    "keras": (as_keras_does, 4),
    "rms": (lambda x: x * lax.rsqrt((x**2).mean() + 1e-3), 1),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_one_step(steps, name):
    found = steps(lambda x: jax.nn.silu(NORMS[name][0](x)))
    assert names(found) == ["norm"]
    (fused,) = (step.params for step in found if step.name == "norm")
    assert (fused["groups"], fused["activation"]) == (NORMS[name][1], "silu")


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_softmax_of_attention_is_one_step(steps, dtype):
    found = names(steps(lambda x: attend(x.reshape(-1, 4).astype(dtype))))
    assert found.count("softmax") == 1 and "exp" not in found


def test_what_only_resembles_a_fused_form_keeps_its_meaning():
    @jax.custom_jvp
    def relu(x):
        return jnp.maximum(x, 0)

    relu.defjvp(lambda xs, ts: (relu(*xs), ts[0]))

    def fn(kernel, x):
        y, mean = conv(x, kernel), x.mean((0, 1), keepdims=True)
        normed = lambda centre, variance: (x - centre) * lax.rsqrt(variance + 1e-3)
        variance = x.var((0, 1), keepdims=True)
        return (
            relu(conv(x, kernel)), jax.nn.relu(y) + y, VECTOR - conv(x, kernel),
            (conv(x, kernel) + x) * VECTOR, normed(mean[..., ::-1], variance),
            normed(lax.stop_gradient(mean), variance),
            normed(mean, x.var((0, 1), keepdims=True, ddof=1)),
            normed(x.mean(), variance), by_channels_first(x), as_keras_does(x),
        )  # fmt: skip

    check(fn, KERNEL, [(4, 5), (3, 3)])


def primitives(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn.primitive.name
        for inner in inner_jaxprs(eqn):
            yield from primitives(inner)


def test_the_gradient_of_an_ordinary_network_has_no_scatter():
    def network(kernel, x):
        y = pool(conv(x, kernel, 2), "max", 3, 2)
        y = attend(y.reshape(-1, 4)).reshape(y.shape) * y.mean((0, 1), keepdims=True)
        for method in "nearest", "linear":
            y = jax.image.resize(y, (2 * y.shape[0], 2 * y.shape[1], 4), method)
        for mode in "reflect", "edge":
            y = conv(jnp.pad(y, ((1, 1), (2, 0), (0, 0)), mode), kernel, 1, "VALID")
        return jnp.concatenate([x, y], -1)[1:, ::2, :3].sum()

    step = jax.grad(lambda kernel: rr.per_item(network)(kernel, PACKED).sum())
    found = set(primitives(jax.make_jaxpr(step)(KERNEL)))
    assert "rrconv_reduce" in found and not any(name.startswith("scatter") for name in found)
    assert "conv_general_dilated" not in found
