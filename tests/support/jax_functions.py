"""Finds a way to call each public function of JAX on a matrix, by the names of its parameters."""

import functools
import inspect
import itertools
import warnings

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
from jax import lax

SIZE = 4
MATRIX = jax.ShapeDtypeStruct((SIZE, SIZE), np.float32)
STATS = [x for x in vars(jsp.stats).values() if inspect.ismodule(x)]
MODULES = [
    *(jnp, jnp.fft, jnp.linalg, lax, lax.linalg, jax.nn, jax.random),
    *(jsp.fft, jsp.integrate, jsp.linalg, jsp.ndimage, jsp.signal, jsp.special, jsp.sparse.linalg),
    *(jsp.cluster.vq, jsp.stats, *STATS),
]
# These take no array, return none, use files, or need the axis of a `shard_map`.
NOT_CALLED = set(
    """after_all all_to_all arange array_repr array_str axis_index axis_size bartlett bernoulli
    blackman broadcast_shapes broadcasted_iota can_cast conv_dimension_numbers
    conv_general_permutations conv_general_shape_tuple conv_transpose_shape_tuple create_token
    dce_sink dft diag_indices dtype einsum_path empty empty_like eye fftfreq from_dlpack frombuffer
    fromfile fromfunction fromiter frompyfunc fromstring get_printoptions
    get_scaled_dot_general_config hadamard hamming hanning helmert hilbert identity indices
    invhilbert invpascal iscomplexobj isdtype isrealobj isscalar issubdtype iterable key_dtype
    key_impl load mask_indices ndim ones padtype_to_pads pascal pbroadcast ppermute printoptions
    promote_types pshuffle psum_scatter_start pswapaxes ragged_all_to_all reduce_window_shape_tuple
    result_type rfftfreq rng_uniform save savez set_printoptions shape size tri tril_indices
    trim_zeros triu_indices zeros""".split()  # noqa: SIM905
)

# What to try for a parameter, as functions of the matrix.
ARRAYS = [
    lambda a: a,
    lambda a: a[1],
    lambda a: (a * 4).astype(jnp.int32),
    lambda a: (a[1] * 4).astype(jnp.int32),
    lambda a: a > 0.2,
    lambda a: [a, a.T],
    lambda a: a[None, None],
    lambda a: a[0, 1],
    lambda a: a[1] > 0.2,
]
OTHERS = [
    lambda a, x=x: x for x in (1, 2, (0,), (SIZE, SIZE), (1, 0), (1, 1), 0.5, (), jnp.complex64)
]
BY_NAME = {
    "key": lambda a: jax.random.fold_in(jax.random.key(0), (a[0, 0] * 4).astype(jnp.int32)),
    "size": lambda a: SIZE,
    "padding": lambda a: "SAME",
    **dict.fromkeys(("new_dtype", "index_dtype"), lambda a: jnp.int32),
    **dict.fromkeys(("axis", "axis1", "source", "start_index"), lambda a: 0),
    **dict.fromkeys(("axis2", "destination"), lambda a: 1),
    **dict.fromkeys(("slice_size", "limit_index", "mantissa_bits"), lambda a: 3),
    "exponent_bits": lambda a: 5,
    "seed": lambda a: a.argmin(),
    "window_strides": lambda a: (1, 1),
}

SPELLED_OUT = {
    "jax.lax.conv": lambda a: lax.conv(a[:, None], a[:, None], (1,), "SAME"),
    "jax.lax.conv_general_dilated": lambda a: lax.conv_general_dilated(
        a[:, None], a[:, None], (2,), "SAME", rhs_dilation=(2,)
    ),
    "jax.lax.conv_transpose": lambda a: lax.conv_transpose(a[..., None], a[:, None], (2,), "SAME"),
    "jax.lax.conv_general_dilated_patches": lambda a: lax.conv_general_dilated_patches(
        a[None], (2,), (1,), "SAME"
    ),
    "jax.lax.conv_with_general_padding": lambda a: lax.conv_with_general_padding(
        a[:, None], a[:, None], (1,), [(1, 2)], (2,), (1,)
    ),
    "jax.lax.fft": lambda a: lax.fft(a, "RFFT", (SIZE,)),
    "jax.lax.gather": lambda a: a[a.argmin(0), ::2],
    "jax.lax.imag": lambda a: lax.imag(lax.complex(a, a.T)),
    "jax.lax.real": lambda a: lax.real(lax.complex(a, a.T)),
    "jax.nn.dot_product_attention": lambda a: jax.nn.dot_product_attention(
        *[a[..., None, None]] * 3, is_causal=True
    ),
    "jax.numpy.cross": lambda a: jnp.cross(a[:, 1:], a[:, :3]),
    "jax.numpy.fill_diagonal": lambda a: jnp.fill_diagonal(a, a[1], inplace=False),
    "jax.numpy.linalg.cross": lambda a: jnp.linalg.cross(a[:, 1:], a[:, :3]),
    "jax.numpy.place": lambda a: jnp.place(a, a > 0.1, a[1], inplace=False),
    "jax.numpy.put": lambda a: jnp.put(a, np.array([1, 7]), a[1, :2], inplace=False),
    "jax.numpy.put_along_axis": lambda a: jnp.put_along_axis(
        a, a.argmin(0)[None], 2.0, 0, inplace=False
    ),
    "jax.numpy.unpackbits": lambda a: jnp.unpackbits((a * 99).astype(jnp.uint8)),
    "jax.numpy.vectorize": lambda a: jnp.vectorize(jnp.dot, signature="(n),(n)->()")(a, a.T),
    "jax.random.bernoulli": lambda a: jax.random.bernoulli(jax.random.key(0), a),
    "jax.random.pareto": lambda a: jax.random.pareto(jax.random.key(0), a + 2),
    "jax.random.wrap_key_data": lambda a: jax.random.wrap_key_data(
        (a[:, :2] * 99).astype(jnp.uint32)
    ),
    "jax.scipy.linalg.cho_solve": lambda a: jsp.linalg.cho_solve((a, True), a.T),
    "jax.scipy.signal.welch": lambda a: jsp.signal.welch(a, nperseg=2),
    "jax.lax.associative_scan": lambda a: lax.associative_scan(jnp.multiply, a),
    "jax.lax.broadcast_in_dim": lambda a: lax.broadcast_in_dim(a, (2, SIZE, SIZE), (1, 2)),
    "jax.lax.composite": lambda a: lax.composite(jnp.floor, "my.floor")(lax.stop_gradient(a) * 9),
    "jax.lax.cond": lambda a: lax.cond(a[0, 0] > 0, lambda: a.T, lambda: a),
    "jax.lax.custom_linear_solve": lambda a: lax.custom_linear_solve(
        lambda v: a @ v,
        a[1],
        lambda _, b: jnp.linalg.solve(a, b),
        lambda _, b: jnp.linalg.solve(a.T, b),
    ),
    "jax.lax.custom_root": lambda a: lax.custom_root(
        lambda v: v**2 - a, a, lambda *_: jnp.sqrt(a), lambda g, y: y / g(jnp.ones_like(y))
    ),
    "jax.lax.dot_general": lambda a: lax.dot_general(a, a, (((1,), (0,)), ((0,), (1,)))),
    "jax.lax.dynamic_slice": lambda a: lax.dynamic_slice(a, (a[0].argmin(), 1), (1, 2)),
    "jax.lax.fori_loop": lambda a: lax.fori_loop(0, 2, lambda _, b: b @ a, a),
    "jax.lax.map": lambda a: lax.map(jnp.cumsum, a, batch_size=3),
    "jax.lax.pad": lambda a: lax.pad(a, a[0, 0], ((1, -1, 1), (0, 2, 0))),
    "jax.lax.platform_dependent": lambda a: lax.platform_dependent(a, cpu=jnp.sin, default=jnp.cos),
    "jax.lax.ragged_dot": lambda a: lax.ragged_dot(a, jnp.stack([a, a.T]), jnp.array([1, 3])),
    "jax.lax.reduce": lambda a: lax.reduce(a, 0.0, lambda x, y: x + y + x * y, (1,)),
    "jax.lax.reduce_and": lambda a: lax.reduce_and((a * 99).astype(jnp.int32), (1,)),
    "jax.lax.reduce_or": lambda a: lax.reduce_or((a * 99).astype(jnp.int32), (1,)),
    "jax.lax.reduce_xor": lambda a: lax.reduce_xor((a * 99).astype(jnp.int32), (1,)),
    "jax.lax.reduce_window": lambda a: lax.reduce_window(
        a, -np.inf, lax.max, (2, 2), (1, 1), "SAME"
    ),
    "jax.lax.reshape": lambda a: lax.reshape(a, (2, 8), (1, 0)),
    "jax.lax.rng_bit_generator": lambda a: lax.rng_bit_generator(
        (a[0] * 99).astype(jnp.uint32), (3,), jnp.uint8
    ),
    # It multiplies in bfloat16, in which these small integers are exact.
    "jax.lax.scaled_dot": lambda a: lax.scaled_dot(*[lax.stop_gradient(jnp.round(a * 8))] * 2),
    "jax.lax.scan": lambda a: lax.scan(lambda c, row: (c @ a + row, c), a[0], a, reverse=True),
    "jax.lax.scatter": lambda a: a.at[np.array([2, 0])].set(a[:2], unique_indices=True),
    "jax.lax.scatter_add": lambda a: a.at[a.argmin(0)].add(a),
    "jax.lax.scatter_max": lambda a: a.at[np.array([2, 2])].max(a[:2] * 2),
    "jax.lax.scatter_min": lambda a: a.at[np.array([2, 2])].min(a[:2] * 2),
    "jax.lax.scatter_mul": lambda a: a.at[np.array([2, 0])].mul(a[:2], unique_indices=True),
    "jax.lax.scatter_sub": lambda a: a.at[a.argmin(0)].subtract(a),
    "jax.lax.slice": lambda a: lax.slice(a, (1, 0), (4, 4), (2, 3)),
    "jax.lax.switch": lambda a: lax.switch(a[0].argmax(), [jnp.transpose, jnp.sort, jnp.sin], a),
    "jax.lax.while_loop": lambda a: lax.while_loop(
        lambda b: b.sum() < 9, lambda b: b + lax.stop_gradient(a), jnp.zeros_like(a)
    ),
    "jax.numpy.apply_along_axis": lambda a: jnp.apply_along_axis(jnp.cumsum, 0, a),
    "jax.numpy.bincount": lambda a: jnp.bincount(a.argmin(0), a[1], length=SIZE),
    "jax.numpy.choose": lambda a: jnp.choose(a.argmin(0), a, mode="clip"),
    "jax.numpy.einsum": lambda a: jnp.einsum("ij,jk,kk->ik", a, a, a),
    "jax.numpy.piecewise": lambda a: jnp.piecewise(a, [a > 0.2], [jnp.sin, jnp.cos]),
    "jax.numpy.select": lambda a: jnp.select([a > 0.5, a > 0.1], [a, a.T]),
    "jax.numpy.where": lambda a: jnp.where(a > 0.1, a, a.T),
    "jax.random.choice": lambda a: jax.random.choice(jax.random.key(0), a, (3,), p=a[1]),
    "jax.scipy.ndimage.map_coordinates": lambda a: jsp.ndimage.map_coordinates(a, [a, a.T], 1),
}


def public_functions():
    """Each function under the first of its names."""
    found = {}
    with warnings.catch_warnings(action="error"):
        for module in MODULES:
            for name, x in sorted(vars(module).items()):
                is_function = callable(x) and not inspect.isclass(x)
                if (
                    is_function
                    and not name.startswith("_")
                    and (name not in NOT_CALLED or f"{module.__name__}.{name}" in SPELLED_OUT)
                ):
                    found.setdefault(id(x), (f"{module.__name__}.{name}", x))
    return dict(found.values())


FUNCTIONS = public_functions()


def numbers(result):
    """A function's array results as float32 arrays."""
    arrays = [x for x in jax.tree.leaves(result) if isinstance(x, jax.Array)]
    arrays = [
        jax.random.key_data(x) % 1000 if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        for x in arrays
    ]
    return [(x.real + x.imag if jnp.iscomplexobj(x) else x).astype(jnp.float32) for x in arrays]


def candidates(fn):
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        return
    named = [
        p
        for p in parameters
        if p.kind != p.VAR_KEYWORD and (p.default is p.empty or p.name == "size")
    ]
    if not named and parameters:
        named = parameters[:1]
    choices = [[BY_NAME[p.name]] if p.name in BY_NAME else ARRAYS + OTHERS for p in named]
    if len(named) == 1 and named[0].kind == named[0].VAR_POSITIONAL and isinstance(fn, jnp.ufunc):
        named, choices = named * fn.nin, choices * fn.nin
    # The same kind of array for all, and then that with one or two others.
    alike = ([options[min(i, len(options) - 1)] for options in choices] for i in range(len(ARRAYS)))
    for count, base in itertools.product(range(3), alike):
        for places in itertools.combinations(reversed(range(len(named))), count):
            for swapped in itertools.product(
                *(choices[i][::-1] if count > 1 else choices[i] for i in places)
            ):
                makers = dict(enumerate(base)) | dict(zip(places, swapped, strict=True))
                yield functools.partial(call, fn, named, makers)


def call(fn, parameters, makers, a):
    # A different matrix for each parameter keeps a comparison or a difference from being trivial.
    values = [makers[i](a.T * 0.9 if i % 2 else a) for i in range(len(parameters))]
    pairs = list(zip(parameters, values, strict=True))
    by_name = {p.name: x for p, x in pairs if p.kind == p.KEYWORD_ONLY or p.name == "size"}
    return fn(*(x for p, x in pairs if p.name not in by_name), **by_name)


def summed(fn):
    return jax.jit(lambda a: sum(x.sum() for x in numbers(fn(a))))


def traces(fn):
    try:
        with warnings.catch_warnings(action="error"):
            return fn.trace(MATRIX).jaxpr.jaxpr
    except Exception:
        return None


@functools.cache
def way_to_call(name, tries=120):
    """A function of the matrix that calls the named one and that JAX can differentiate, or None."""
    if name in SPELLED_OUT:
        return SPELLED_OUT[name]
    for fn in itertools.islice(candidates(FUNCTIONS[name]), tries):
        jaxpr = traces(loss := summed(fn))
        if jaxpr and not jaxpr.effects and any(jaxpr.invars[0] in eqn.invars for eqn in jaxpr.eqns):
            return (
                fn if traces(jax.jit(jax.grad(loss))) else lambda a, fn=fn: fn(lax.stop_gradient(a))
            )
    return None
