"""Checked access to a file's keys."""

import reprlib
from collections.abc import Callable, Collection
from typing import Any

REQUIRED: Any = object()
_FLOAT32_LIMIT = 2.0**128


class Metadata(dict[str, Any]):
    """Each method returns the key's value, or the default if it is absent, or raises an error that names it."""

    def __init__(self) -> None:
        super().__init__()
        self._examined: set[str] = set()

    def refuse_unexamined(self, prefix: str, harmless: Collection[str] = ()) -> None:
        """A key that nothing has looked at may change the arithmetic."""
        for key, value in self.items():
            if key.startswith(prefix) and key not in self._examined and key.removeprefix(prefix) not in harmless:
                raise ValueError(f"key {key} is not supported and may change the results, got {reprlib.repr(value)}")

    def checked(self, key: str, wanted: str, accepts: Callable[[Any], bool], default: Any = REQUIRED) -> Any:
        self._examined.add(key)
        if key not in self:
            if default is REQUIRED:
                raise ValueError(f"key {key} is missing; it must be {wanted}")
            return default
        if not accepts(self[key]):
            raise ValueError(f"key {key} must be {wanted}, got {reprlib.repr(self[key])}")
        return self[key]

    def one_of(self, key: str, choices: Collection[Any], default: Any = REQUIRED) -> Any:
        def accepts(value: Any) -> bool:  # by type too, since 1 == 1.0 == True
            return any(type(value) is type(choice) and value == choice for choice in choices)

        return self.checked(key, " or ".join(map(repr, choices)), accepts, default)

    def integer(self, key: str, low: int, high: int, default: Any = REQUIRED) -> int:
        wanted = f"an integer from {low} to {high}"
        return self.checked(key, wanted, lambda value: type(value) is int and low <= value <= high, default)

    def number(self, key: str, low: float, default: Any = REQUIRED) -> float:
        def accepts(value: Any) -> bool:
            return type(value) in (int, float) and low < value < _FLOAT32_LIMIT

        return float(self.checked(key, f"a finite number above {low}", accepts, default))

    def list_of(self, key: str, kind: type, default: Any = REQUIRED) -> list[Any]:
        def accepts(value: Any) -> bool:  # a GGUF array has one type
            return type(value) is list and (not value or type(value[0]) is kind)

        return self.checked(key, f"an array of {kind.__name__}", accepts, default)

    def numbers(self, key: str, count: int, default: Any = REQUIRED) -> list[Any]:
        def accepts(value: Any) -> bool:
            return type(value) is list and len(value) == count and (not value or type(value[0]) in (int, float))

        return self.checked(key, f"an array of {count} numbers", accepts, default)
