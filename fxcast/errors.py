"""How fxcast warns, and how it names the valid choices."""

import difflib
import inspect
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch

_LIBRARIES = (Path(__file__).parent, Path(torch.__file__).parent)
_MOST_CHOICES_LISTED = 20


class FxcastWarning(UserWarning):
    """The category of every warning that fxcast gives."""


def is_own_file(filename: str) -> bool:
    return Path(filename).is_relative_to(_LIBRARIES[0])


def is_library_file(filename: str) -> bool:
    """Whether a file belongs to torch or fxcast, or holds code that they generated."""
    return (
        filename.startswith(("<eval_with_key>", "<frozen"))
        or "torchinductor" in filename
        or filename.endswith(("contextlib.py", "functools.py"))
        or any(Path(filename).is_relative_to(library) for library in _LIBRARIES)
    )


def printable(text: str) -> str:
    """With each character that a terminal would obey, and not show, written as its escape."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def warn(message: str) -> None:
    """Warn at the nearest line of the user's own code."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and is_library_file(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn("\n".join(map(printable, message.split("\n"))), FxcastWarning, stacklevel=level)


def unknown(what: str, value: object, choices: Iterable[str]) -> ValueError:
    """The error for a name that is not among `choices`. A long list is cut to the nearest."""
    names = sorted(choices)
    nearest = difflib.get_close_matches(str(value).lower(), names, _MOST_CHOICES_LISTED, cutoff=0)
    listed = ", ".join(names if len(names) == len(nearest) else nearest)
    if len(names) > len(nearest):
        listed += f" and {len(names) - len(nearest)} more"
    is_typo = difflib.get_close_matches(str(value).lower(), nearest[:1])
    guess = f" Did you mean {nearest[0]!r}?" if is_typo else ""
    return ValueError(f"unknown {what} {value!r}.{guess} Valid choices: {listed}.")


def summary(error: Exception) -> str:
    """Its type and its first line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {printable(first_line)}"
