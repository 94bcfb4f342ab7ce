"""Policy files: short, versioned JSON. They hold only names, and no name is ever imported."""

import collections
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from fxcast.errors import unknown

VERSION = 2
MOST_BYTES = 2**20

_PIN = dict.fromkeys(("module", "op", "code", "reason"), str)
_LISTS = {key: [str] for key in ("whitelist", "blacklist", "half_modules", "float_modules")}
_SWITCHES = dict.fromkeys(("kernels", "scale_gradients"), bool)
_SHAPE = {"dtype": str, "weight_cache": str, "pins": [_PIN], **_LISTS, **_SWITCHES}
_TYPE_NAMES = {str: "a string", list: "a list", bool: "true or false", dict: "an object"}


def _format(fields: dict[str, Any]) -> str:
    """One line for each field and for each pin, so that a diff shows what changed."""
    # The oldest version that has every field, so that older releases read what they can.
    lines, version = [], 2 if "scale_gradients" in fields or fields["dtype"] == "auto" else 1
    for key, value in {"version": version, **fields}.items():
        text = json.dumps(value, ensure_ascii=False)
        if key == "pins":
            pins = ",\n".join(f"    {json.dumps(pin, ensure_ascii=False)}" for pin in value)
            text = f"[\n{pins}\n  ]"
        lines.append(f'  "{key}": {text}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def write(path: str | os.PathLike[str], fields: dict[str, Any]) -> None:
    """A reader sees the old file or the new one, never a part of either."""
    path = Path(path).expanduser()
    data, target = _format(fields).encode(), path.resolve()
    if len(data) > MOST_BYTES:
        raise ValueError(
            f"this policy takes {len(data):,} bytes, and a policy file at most {MOST_BYTES:,}. "
            "Replace pins with globs in float_modules"
        )
    if path.exists() and not path.is_file():  # A pipe or a device.
        path.write_bytes(data)
        return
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
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is given twice. Keep one")
    return dict(pairs)


def _check(what: str, value: Any, shape: Any) -> None:
    kind: Any = shape if isinstance(shape, type) else type(shape)
    if not isinstance(value, kind):
        raise ValueError(f"{what} must be {_TYPE_NAMES[kind]}, got {json.dumps(value):.60}")
    for number, item in enumerate(value if kind is list else (), start=1):
        _check(f"item {number} of {what}", item, shape[0])
    for key in value if kind is dict else ():
        if key not in shape:
            raise unknown(f"key in {what}", key, shape)
        _check(f'"{key}" in {what}', value[key], shape[key])
    if shape is _PIN and not value.keys() >= {"module", "op"}:
        raise ValueError(f'{what} needs a "module" and an "op". The model itself is the module ""')


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields in a file, checked for their JSON types. `Policy` checks their values."""
    with Path(path).expanduser().open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ValueError(f"it is too large: a policy file has at most {MOST_BYTES:,} bytes (1 MiB)")
    try:
        fields = json.loads(data, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(
            f"it is not valid JSON ({error}). Save it as UTF-8, with straight double quotes, and "
            "no comments or trailing commas"
        ) from None
    # Before the keys, because a newer version explains an unknown one.
    version: Any = fields.pop("version", None) if isinstance(fields, dict) else None
    if type(version) not in (int, float) or version % 1 or version < 1:
        raise ValueError('it must be an object with a format version: {"version": 1}')
    if version > VERSION:
        raise ValueError(f"it has format version {version}, which is newer. Upgrade fxcast")
    _check("the file", fields, _SHAPE | {"version": int})
    return fields
