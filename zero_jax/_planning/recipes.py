"""Spells a setting as code to paste."""

import json
import numbers
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from zero_jax._planning.targets import Target

Options = Mapping[str, Any]
_NONE: Options = types.MappingProxyType({})


class Loop(NamedTuple):
    """What a recipe says besides the `Zero`.

    Attributes:
      dtype: What the params are cast to, if anything.
      quantize: The format of the frozen base, if the recipe is to load it.
      optimizer: The keyword arguments for `zero.optimizer`.
      step: Those for `zero.step`.
      args: Whether the loss takes further arguments.
      adds_adapters: Whether the params are only a base, to which the recipe adds "lora".
    """

    dtype: Any = None
    quantize: Any = None
    optimizer: Options = _NONE
    step: Options = _NONE
    args: bool = False
    adds_adapters: bool = False

    def lines(self) -> list[str]:
        cast = {} if self.dtype is None else {"dtype": self.dtype}
        params = _call("zero.shard", ["params"], cast)
        if self.quantize:
            like = _call("zero.shard", ["shapes"], cast)
            params = _call("zero_jax.weights.load", ["path", like], {"quantize": self.quantize})
        lines, rest = [f"params = {params}"], ", *args" * self.args
        if self.adds_adapters:
            lines = [f"base = {params}", 'params = {"params": base, "lora": zero.shard(adapters)}']
        return [
            *lines,
            f"tx = {_call('zero.optimizer', ['optimizer'], self.optimizer)}",
            f"step = {_call('zero.step', ['loss_fn', 'tx'], self.step)}",
            "opt_state = step.init(params)",
            f"params, opt_state, loss = step(params, opt_state, zero.shard_batch(batch){rest})",
        ]


def zero_code(options: Options, target: Target) -> str:
    arguments = keywords(options)
    if mesh := target.mesh_code:
        arguments.insert(1, f"mesh={mesh}")
    return _call("zero_jax.Zero", arguments, {})


def recipe(environment: Mapping[str, str], zero: str, loop: Loop) -> str:
    variables = [f'os.environ["{name}"] = "{value}"' for name, value in environment.items()]
    if variables:
        variables = ["import os  # Set these before JAX is imported.", *variables, ""]
    return "\n".join([*variables, f"zero = {zero}", *loop.lines()])


def keywords(options: Options) -> list[str]:
    return [f"{name}={_spelled(name, value)}" for name, value in options.items()]


def plain(name: str, value: Any) -> Any:
    """An option's value for JSON. A rule goes by its own name, or else by the option's."""
    if _is_dtype(name, value):
        return jnp.dtype(value).name
    if _is_literal(value):
        return value.item() if hasattr(value, "item") else value
    if name == "offload_dir":
        return str(value)
    own = getattr(value, "__name__", "")
    return own if own.isidentifier() else name


def _call(function: str, arguments: Sequence[str], options: Options) -> str:
    return f"{function}({', '.join([*arguments, *keywords(options)])})"


def _spelled(name: str, value: Any) -> str:
    found = plain(name, value)
    if not (name == "offload_dir" or _is_dtype(name, value) or _is_literal(value)):
        return str(found)
    return (
        json.dumps(found, ensure_ascii=False)
        if isinstance(found, str)
        else repr(found).replace("'", '"')
    )


def _is_dtype(name: str, value: Any) -> bool:
    return name.endswith("dtype") and (isinstance(value, type) or not callable(value))


def _is_literal(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_literal, value))
    return value is None or isinstance(value, str | numbers.Number)
