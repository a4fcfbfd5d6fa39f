"""Fills in the values that a config leaves as "auto"."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

# The defaults of Transformers' `TrainingArguments`, under DeepSpeed's names.
DEFAULTS = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_accumulation_steps": 1,
    "gradient_clipping": 1.0,
    "lr": 5e-5,
    "betas": (0.9, 0.999),
    "eps": 1e-8,
    "weight_decay": 0.0,
    "warmup_min_lr": 0.0,
    "warmup_num_steps": 0,
    "bf16": False,
    "fp16": False,
}
# Accepted with any config, so that one script can serve them all.
_COMMON = (*DEFAULTS, "train_batch_size", "warmup_max_lr", "total_num_steps", "hidden_size")
FROM_TRANSFORMERS = {
    "per_device_train_batch_size": "train_micro_batch_size_per_gpu",
    "max_grad_norm": "gradient_clipping",
    "learning_rate": "lr",
    "adam_beta1": "betas",
    "adam_beta2": "betas",
    "adam_epsilon": "eps",
    "warmup_steps": "warmup_num_steps",
    "max_steps": "total_num_steps",
    "num_training_steps": "total_num_steps",
}


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def closest(name: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower = {known.lower(): known for known in names}
    matches = difflib.get_close_matches(name.strip().lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


class Keywords:
    """The caller's keyword arguments, and a record of what the config asked of them.

    Attributes:
      given: The arguments that are not None.
      known: The names that mean something for this config.
      missing: For each name that is still needed, the key that needs it.
    """

    def __init__(self, arguments: Mapping[str, Any]):
        self.given = {name: value for name, value in arguments.items() if value is not None}
        self.known = set(_COMMON)
        self.missing: dict[str, str] = {}
        self._names = list(arguments)
        self._used: set[str] = set()
        self._defaulted: dict[str, Any] = {}

    def take(self, name: str) -> Any:
        self._used.add(name)
        return self.given[name]

    def default(self, name: str) -> Any:
        return self._defaulted.setdefault(name, DEFAULTS[name])

    def unused(self) -> dict[str, str]:
        reason = 'A keyword argument only fills an "auto", and the config has none for it.'
        return {f"{name}=": reason for name in self.given if name not in self._used}

    def check(self) -> None:
        """Raises if an argument has an unknown name, or if any are still needed."""
        for name in (name for name in self._names if name not in self.known):
            match = FROM_TRANSFORMERS.get(name) or closest(name, self.known)
            raise TypeError(
                f"Unexpected keyword argument {name!r}. "
                + (f"Did you mean {match!r}? " if match else "")
                + 'Keywords fill the config\'s "auto" values, and are named as its keys are.'
            )
        if not self.missing:
            return
        needed = ", ".join(f"{name}= (for {key})" for name, key in self.missing.items())
        defaults = ", ".join(f"{name}={value}" for name, value in self._defaulted.items())
        rest = f" Unless passed too, these get Transformers' defaults: {defaults}."
        raise ValueError(
            f"The config leaves values open that have no default. Write them in, or pass: {needed}."
            + (rest if defaults else "")
        )
