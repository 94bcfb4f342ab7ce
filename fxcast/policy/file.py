"""Policy files: short, versioned JSON. They hold only names, and no name is ever imported."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fxcast.errors import unknown

VERSION = 1
MOST_BYTES = 2**20

_PIN_KEYS = ("module", "op", "code", "reason")
_TYPES = {
    "dtype": str,
    "whitelist": list,
    "blacklist": list,
    "half_modules": list,
    "float_modules": list,
    "weight_cache": str,
    "kernels": bool,
    "pins": list,
}
_TYPE_NAMES = {str: "a string", list: "a list", bool: "true or false", dict: "an object"}


def _format(fields: dict[str, Any]) -> str:
    """One line for each field and for each pin, so that a diff shows what changed."""
    lines = []
    for key, value in {"version": VERSION, **fields}.items():
        text = json.dumps(value, ensure_ascii=False)
        if key == "pins":
            pins = ",\n".join(f"    {json.dumps(pin, ensure_ascii=False)}" for pin in value)
            text = f"[\n{pins}\n  ]"
        lines.append(f'  "{key}": {text}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def write(path: str | os.PathLike[str], fields: dict[str, Any]) -> None:
    """A reader sees the old file or the new one, never a part of either."""
    data, target = _format(fields).encode(), Path(path).resolve()
    if len(data) > MOST_BYTES:
        raise ValueError(
            f"this policy takes {len(data):,} bytes, and a policy file at most {MOST_BYTES:,}. "
            "Replace pins with globs in float_modules"
        )
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {target.parent}")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} is given twice. Keep one")
        result[key] = value
    return result


def _parse(data: bytes) -> Any:
    if len(data) > MOST_BYTES:
        raise ValueError(f"it is too large: a policy file has at most {MOST_BYTES:,} bytes (1 MiB)")
    if not data.strip():
        raise ValueError("it is empty")
    try:
        # Given bytes, `json` finds the encoding and drops a byte-order mark.
        return json.loads(data, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not valid text. Save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"invalid JSON at line {error.lineno}, column {error.colno}: {error.msg}. JSON takes "
            "straight double quotes, and no comments or trailing commas"
        ) from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply to be a policy") from None


def _check_type(what: str, value: Any, expected: type) -> None:
    if not isinstance(value, expected):
        raise ValueError(f"{what} must be {_TYPE_NAMES[expected]}, got {json.dumps(value):.60}")


def _check_keys(what: str, keys: Iterable[str], choices: Iterable[str]) -> None:
    for key in keys:
        if key not in choices:
            raise unknown(what, key, choices)


def _check_version(version: Any) -> None:
    if type(version) not in (int, float) or version % 1 or version < 1:
        found = "none" if version is None else f"{json.dumps(version):.60}"
        raise ValueError(f'it needs a format version, as in "version": {VERSION}, but has {found}')
    if version > VERSION:
        raise ValueError(
            f"it has format version {version}, which is newer than the {VERSION} that this fxcast "
            "reads. Upgrade fxcast"
        )


def _check_pin(what: str, pin: Any) -> None:
    _check_type(what, pin, dict)
    _check_keys(f"key in {what}", pin, _PIN_KEYS)
    if "module" not in pin or "op" not in pin:
        raise ValueError(f'{what} needs a "module" and an "op". The model itself is the module ""')
    for key, value in pin.items():
        _check_type(f'"{key}" in {what}', value, str)


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields in a file, checked for their JSON types. `Policy` checks their values."""
    with Path(path).open("rb") as file:
        fields = _parse(file.read(MOST_BYTES + 1))
    _check_type("the whole file", fields, dict)
    # Before the keys, because a newer version explains an unknown one.
    _check_version(fields.pop("version", None))
    _check_keys("key", fields, (*_TYPES, "version"))
    for key, value in fields.items():
        _check_type(f'"{key}"', value, _TYPES[key])
        for number, item in enumerate(value if isinstance(value, list) else (), start=1):
            if key == "pins":
                _check_pin(f"pin {number}", item)
            else:
                _check_type(f'item {number} of "{key}"', item, str)
    return fields
