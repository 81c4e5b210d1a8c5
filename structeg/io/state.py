"""What a model saves, and the checks that it passes when it is opened.

Kernels trust their indices, so nothing from a file reaches one unchecked. A check raises `ValueError`, which `opening`
turns into one line.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from safetensors import SafetensorError

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.files import PathLike

Json = dict[str, Any]
Value = TypeVar("Value")


class Damaged(ValueError):
    """A saved value that no release writes."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Damaged(problem)


@contextmanager
def opening(path: PathLike) -> Iterator[None]:
    """Turn whatever a damaged file causes into one line."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, SafetensorError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise InputError(f"{path} is damaged: {cause[:300]}") from None


class ModelState(NamedTuple):
    settings: Json
    arrays: dict[str, Array]

    def setting(self, name: str, kind: type[Value] | Any) -> Value:
        """Return a setting, checked to have this type. A dataclass must have exactly its fields."""
        import msgspec

        saved = self.settings[name]
        try:
            value = msgspec.convert(saved, kind)
        except msgspec.ValidationError as error:
            raise Damaged(f"{name}: {error}") from None
        if is_dataclass(value):
            require(saved.keys() == {field.name for field in fields(value)}, f"{name} does not have its usual fields")
        return value

    def array(self, name: str, dtype: DTypeLike, *shape: int | None) -> Array:
        """Return an array, checked to have this type and shape. A size of None allows any."""
        array = self.arrays[name]
        fits = array.ndim == len(shape) and all(size in (None, found) for size, found in zip(shape, array.shape))
        require(array.dtype == dtype and fits, f"the array {name} does not fit the model's settings")
        return array

    def strings(self, name: str) -> list[str]:
        """Unpack the strings that `pack_strings` stored."""
        strings = json.loads(self.array(name, np.uint8, None).tobytes())
        require(isinstance(strings, list) and set(map(type, strings)) <= {str}, f"{name} must hold strings")
        return strings

    def nest(self, name: str, inner: "ModelState") -> None:
        """Put another state inside this one."""
        self.settings[name] = inner.settings
        self.arrays.update({f"{name}.{key}": array for key, array in inner.arrays.items()})

    def nested(self, name: str) -> "ModelState":
        prefix = f"{name}."
        arrays = {key.removeprefix(prefix): array for key, array in self.arrays.items() if key.startswith(prefix)}
        return ModelState(self.setting(name, dict), arrays)

    def packed_weights(self, rows: int, columns: int) -> tuple[Array, Array]:
        """Check and return the two arrays that `pack_weights` stored: the bits, and the values."""
        present = self.arrays["present"]
        values = self.arrays["weights"]
        spare = -rows * columns % 8
        fits = present.dtype == np.uint8 and present.shape == ((rows * columns + spare) // 8,)
        fits = fits and values.shape == (np.bitwise_count(present).sum(),) and not (present[-1:] % 2**spare).any()
        require(fits, "its weights do not fit its features and labels")
        require(values.dtype.kind == "f" and np.isfinite(values).all(), "its weights are not finite numbers")
        return present, values

    def weights(self, rows: int, columns: int) -> Array:
        """Unpack the weights that `pack_weights` stored, as a dense matrix in float64."""
        present, values = self.packed_weights(rows, columns)
        weights = np.zeros(rows * columns)
        weights[np.unpackbits(present, count=rows * columns).view(np.bool_)] = values
        return weights.reshape(rows, columns)


def pack_strings(strings: Iterable[str]) -> Array:
    """Store strings as the bytes of a JSON list, which holds any string and loads fast."""
    return np.frombuffer(json.dumps(list(strings), separators=(",", ":")).encode(), np.uint8)


def pack_weights(weights: Array, dtype: DTypeLike) -> dict[str, Array]:
    """Store weights as the entries that are not 0 in this type, and a bit for each entry."""
    rounded = weights.astype(dtype)
    present = rounded != 0
    return {"weights": rounded[present], "present": np.packbits(present)}
