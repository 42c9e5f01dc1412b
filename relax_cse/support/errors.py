"""Failures that the user can put right, and how other failures become one."""

import contextlib
import re
from collections.abc import Iterator


class InputError(ValueError):
    """Something that the user can put right. The message is all that they need to see."""


class Refusal(Exception):
    """Why one op cannot be imported. The reader adds the file, the node and advice."""


class Impossible(Refusal):
    """The op would fail whenever it ran."""


class NeedsNumber(Refusal):
    """A converter needs a number where the model has a symbol. Fixing the shapes may help."""


@contextlib.contextmanager
def explained(context: str) -> Iterator[None]:
    """Report any failure in the block as bad input. TVM, onnx and torch raise every class."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{context}: {cause(error)}") from error


def cause(error: BaseException) -> str:
    """The message of `error`, without any stack trace that a library has pasted into it."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    text = re.sub(r"(?s)(Traceback|Original traceback|Stack trace)\b.*", "", str(error)).strip()
    text = re.sub(r"Check failed: .*? is false: (?=\S)", "", text)
    if not text or isinstance(error, KeyError):
        text = f"{type(error).__name__} {text}".strip()
    return text if len(text) <= 1000 else f"{text[:1000]}..."
