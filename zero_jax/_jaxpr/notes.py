"""An identity that carries a Python object, by which a program tells its readers about itself.

Unlike a log, a note is still there when JAX reuses a trace. It follows its value through `grad`
and `vmap`, and leaves nothing in the compiled program.
"""

from collections.abc import Hashable
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

note_p = Primitive("zero_note")
note_p.def_impl(lambda x, note: x)
note_p.def_abstract_eval(lambda x, note: x)
mlir.register_lowering(note_p, lambda _, x, note: [x])
ad.deflinear2(note_p, lambda cotangent, _, note: [annotate(cotangent, note)])
batching.defvectorized(note_p)


def annotate(x: Any, note: Hashable) -> Any:
    return note_p.bind(x, note=note)
