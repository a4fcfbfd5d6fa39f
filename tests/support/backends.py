"""Has CPU devices run the program that another platform gets."""

import dataclasses

from zero_jax._core.backend import BACKENDS


def on(platform, zero):
    subclass = type("Zero", (type(zero),), {"_backend": BACKENDS[platform]})
    return subclass(**{x.name: getattr(zero, x.name) for x in dataclasses.fields(zero)})
