"""Reads one object of a config, and accounts for every key in it."""

import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from zero_jax._deepspeed import auto
from zero_jax._deepspeed.keys import is_comment
from zero_jax._deepspeed.kinds import Kind, choice

REQUIRED: Any = object()


class Section:
    """An object in a config. Each of its keys must be read, ignored or refused before `close`.

    A key whose value is null counts as absent.

    Attributes:
      keywords: What fills "auto" values, shared by all sections of a config.
      ignored: The reason for each key that has no effect, likewise shared.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        keywords: auto.Keywords,
        ignored: dict[str, str],
        path: str = "",
    ):
        self.keywords, self.ignored = keywords, ignored
        self._values, self._path = values, path
        self._known: set[str] = set()
        self._unused: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._values)

    def __contains__(self, key: str) -> bool:
        return self.raw(key) is not None

    def name(self, key: str) -> str:
        return f"{self._path}.{key}" if self._path else key

    def raw(self, key: str) -> Any:
        self._known.add(key)
        return self._values.get(key)

    def spelling(self, key: str, alias: str) -> str:
        """Which of a setting's two names the config uses. With neither, `key`."""
        if key in self and alias in self:
            names = f"{self.name(key)} and {self.name(alias)}"
            raise ValueError(f"{names} are the same setting, given twice. Keep {key}.")
        return alias if alias in self else key

    def section(self, key: str) -> "Section":
        values = self.raw(key)
        if not isinstance(values, dict | None):
            raise ValueError(
                f"{self.name(key)} must be an object in braces, got {reprlib.repr(values)}."
            )
        return Section(values or {}, self.keywords, self.ignored, self.name(key))

    def get(
        self, key: str, kind: Kind, default: Any = REQUIRED, *, keyword: str = "", fill: Any = None
    ) -> Any:
        """Returns a key's value, or None if `keywords.check` is going to ask for it.

        Args:
          key: The key.
          kind: Checks and converts the value.
          default: The value if the key is absent. A required key that is absent counts as "auto".
          keyword: The argument that fills an "auto", if it is not named as the key is.
          fill: The value of an "auto" with no argument, in place of Transformers' default.
        """
        value, keyword, keywords = self.raw(key), keyword or key, self.keywords
        keywords.known.add(keyword)
        if value is None and default is not REQUIRED:
            return default
        if value is not None and not auto.is_auto(value):
            return convert(value, kind, self.name(key))
        if keyword in keywords.given:
            return convert(keywords.take(keyword), kind, f"{keyword}=")
        if fill is not None:
            return fill
        if value is not None and keyword in auto.DEFAULTS:
            return keywords.default(keyword)
        keywords.missing.setdefault(keyword, self.name(key))
        return None

    def type(self, names: Collection[str], otherwise: str) -> str:
        """Returns the section's "type", one of `names`. `otherwise` is the advice for any other."""
        if "type" not in self:
            self.raw("params")
            self.close()  # The key may be misspelt.
            raise ValueError(f"{self._path} needs a type: one of {', '.join(names)}.")
        try:
            return convert(self.raw("type"), choice(names), self.name("type"))
        except ValueError as error:
            match = auto.closest(str(self.raw("type")), names, cutoff=0.7)
            hint = f" Did you mean {match}?" if match else ""
            raise ValueError(f"{error}{hint} For any other, {otherwise}.") from None

    def ignore(self, key: str, reason: str) -> None:
        if key in self:
            self.ignored[self.name(key)] = reason

    def ignore_all(self, reasons: Mapping[str, str]) -> None:
        """Ignores keys that never have an effect."""
        self._unused.update(reasons)
        self.keywords.known.update(key for key in reasons if auto.is_auto(self.raw(key)))
        for key, reason in reasons.items():
            self.ignore(key, reason)

    def refuse(self, key: str, advice: str) -> ValueError:
        value = reprlib.repr(self.raw(key))
        return ValueError(f"{self.name(key)} is {value}, which is not supported. {advice}")

    def refuse_all(self, advice: Mapping[str, str]) -> None:
        """Refuses features that are switched on, and ignores those that are off."""
        for key in advice:
            if _is_on(self.raw(key)):
                raise self.refuse(key, advice[key])
            self.ignore(key, "It is switched off.")

    def close(self, *, lenient: bool = False, elsewhere: Iterable[str] = ()) -> None:
        """Raises for a key that was not read, ignored or refused, unless it is a comment.

        Args:
          lenient: Whether to ignore one, unless it looks like a slip for a key that has an effect.
          elsewhere: The full names of keys in other sections, for one that was misplaced.
        """
        homes = {name.rpartition(".")[2]: name for name in elsewhere}
        homes |= {
            theirs: key for theirs, key in auto.FROM_TRANSFORMERS.items() if key in self._known
        }
        for key in self.unread():
            name, match = self.name(key), homes.get(key) or auto.closest(key, self._known)
            hint = f" Did you mean {match}?" if match else ""
            slip = auto.closest(key, self._known - set(self._values), cutoff=0.8)
            if is_comment(key):
                self.ignored[name] = "It is a comment."
            elif lenient and (slip is None or slip in self._unused):
                self.ignored[name] = f"DeepSpeed has no such key, and ignores it too.{hint}"
            else:
                keys = ", ".join(sorted(self._known - self._unused))
                raise ValueError(f"Unknown key {name!r}.{hint or f' Expected one of {keys}.'}")

    def unread(self) -> list[str]:
        return [key for key in self._values if key not in self._known]

    def names(self) -> list[str]:
        """The full names of the keys that have been asked for."""
        return [self.name(key) for key in self._known]


def convert(value: Any, kind: Kind, name: str) -> Any:
    try:
        return kind(value)
    except ValueError as expected:
        raise ValueError(f"{name} must be {expected}, got {reprlib.repr(value)}.") from None


def _is_on(feature: Any) -> bool:
    """A section is on if any `enabled` within it is, or if it has values but no such switch."""
    if not isinstance(feature, dict):
        return bool(feature) and str(feature).strip().lower() not in ("false", "auto")
    return any(map(_is_on, _switches(feature) or feature.values()))


def _switches(section: dict[str, Any]) -> list[Any]:
    if "enabled" in section:
        return [section["enabled"]]
    return [x for child in section.values() if isinstance(child, dict) for x in _switches(child)]
