"""How the command ends."""

import contextlib
import re
from collections.abc import Iterator

DONE, DIFFERENT, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


class InputError(Exception):
    """Something that the user can put right. The message is all that they are shown."""


@contextlib.contextmanager
def explained(context: str) -> Iterator[None]:
    """Report any failure in the block as bad input. TVM and the importers raise every class."""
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
    text = re.sub(r"(?s)(Traceback|Stack trace)\b.*", "", str(error)).strip()
    text = re.sub(r"Check failed: .*? is false: (?=\S)", "", text)
    if not text or isinstance(error, KeyError):
        text = f"{type(error).__name__} {text}".strip()
    return text if len(text) <= 1000 else f"{text[:1000]}..."
