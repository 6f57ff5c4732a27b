"""opkiln's errors, in a form that the `except` clauses of a LiteRT script also catch."""

from collections.abc import Iterator
from contextlib import contextmanager

from opkiln import errors


class LiteError(errors.OpkilnError, ValueError, RuntimeError):
    """LiteRT raises ValueError or RuntimeError, by which of its layers finds the fault. This is both."""


class ModelError(errors.ModelError, LiteError): ...


class UnsupportedError(errors.UnsupportedError, LiteError): ...


class InputError(errors.InputError, LiteError): ...


class ResourceError(errors.ResourceError, LiteError): ...


_LITE_TYPES: dict[type[errors.OpkilnError], type[LiteError]] = {
    errors.ModelError: ModelError,
    errors.UnsupportedError: UnsupportedError,
    errors.InputError: InputError,
}


def translate(error: errors.OpkilnError | MemoryError) -> LiteError:
    kind = next((lite for plain, lite in _LITE_TYPES.items() if isinstance(error, plain)), ResourceError)
    lite_error = kind(str(error) or "out of memory")
    lite_error.node = getattr(error, "node", None)
    return lite_error


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except (errors.OpkilnError, MemoryError) as error:
        raise translate(error) from error
