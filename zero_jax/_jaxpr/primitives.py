"""The keys of rule tables, and the families of primitives that several tables share."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, primitives

from zero_jax._jaxpr import compat
from zero_jax._jaxpr.notes import note_p

# A primitive, or else the name of an unexported one or of a hijax operation's class.
Operation = Primitive | str

# Some supported version of JAX does not export these. Tests trace those that rules depend on.
UNEXPORTED = frozenset(
    """composite compute_on custom_partitioning custom_vmap_call from_edtype log2 one_minus_square
    psum_invariant pvary ragged_dot ragged_dot_general random_wrap reduce_scatter reshard shard_map
    to_edtype xla_metadata_call""".split()  # noqa: SIM905
)
# The hijax operations that are taking the place of primitives, whose rules they share.
_SUCCESSORS = {
    "CheckpointName": primitives.name_p,
    "CustomJVPTraced": primitives.custom_jvp_call_p,
    "CustomVJPTraced": primitives.custom_vjp_call_p,
    "RematTraced": primitives.remat_p,
}
_BY_NAME: dict[str, Operation] = {
    x.name: x for x in (*vars(lax).values(), *vars(primitives).values()) if isinstance(x, Primitive)
} | {name: name for name in UNEXPORTED}


@functools.cache
def named(names: str) -> frozenset[Operation]:
    """The operations with these names, as jaxprs print them. It raises if JAX has renamed one."""
    return frozenset(_BY_NAME[name] for name in names.split())


def operation(primitive: Primitive) -> Operation:
    return primitive.name if primitive.name in UNEXPORTED else primitive


def operation_of(eqn: JaxprEqn) -> Operation:
    if (hijax := compat.hijax_operation(eqn)) is None:
        return operation(eqn.primitive)
    return _SUCCESSORS.get(name := type(hijax).__name__, name)


def name_of(eqn: JaxprEqn) -> str:
    return str(operation_of(eqn))


ELEMENTWISE = named(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt
    imag integer_pow is_finite le lgamma log log1p log2 logistic lt max min mul ne neg not
    one_minus_square or pow real reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    xor"""
)
# These only move elements, so they commute with a cast.
MOVEMENT = named(
    """broadcast_in_dim concatenate dynamic_slice reshape slice split squeeze stack stop_gradient
    transpose unstack"""
)
MATMULS = named("conv_general_dilated dot_general ragged_dot ragged_dot_general")
REDUCTIONS = named(
    "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum"
)
# How the results of a reduction over each part of its operands give that over the whole.
COMBINERS: dict[Operation, Callable[..., jax.Array]] = {
    lax.dot_general_p: jnp.sum,
    # `vmap` leaves these in a jaxpr, over a dimension in place of its named axis.
    lax.pmax_p: jnp.max,
    lax.pmin_p: jnp.min,
    lax.psum_p: jnp.sum,
    lax.reduce_and_p: lambda x, axis: lax.reduce_and(x, [axis]),
    lax.reduce_max_p: jnp.max,
    lax.reduce_min_p: jnp.min,
    lax.reduce_or_p: lambda x, axis: lax.reduce_or(x, [axis]),
    lax.reduce_sum_p: jnp.sum,
    lax.scatter_add_p: jnp.sum,
}
# These return their operand, and at most say how to lay it out or whether to save it.
HINTS = named("copy name reshard sharding_constraint") | {note_p}
IDENTITIES = HINTS | named("stop_gradient")
# Each entry of a result comes from the same entries of the operands.
POINTWISE = ELEMENTWISE | HINTS | named("bitcast_convert_type nextafter pvary threefry2x32")
