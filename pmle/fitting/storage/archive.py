"""pmle's file: a zip of one JSON document and NumPy arrays, with no pickle and no code.

The document is strict JSON. In it, {"$array": name} stands for the member `name`.npy,
{"$tuple": [...]} for a tuple, {"$dict": [[key, value], ...]} for a dict whose keys are not all
text, {"$sparse": [shape, data, indices, indptr]} for a CSR matrix, {"$float": text} for NaN or an
infinity, and {"$date": text} and {"$datetime": text} for labels in ISO 8601. Format 1 lacks the
last three, and has NaN and Infinity as bare words.
"""

import contextlib
import datetime
import json
import math
import os
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import scipy.sparse

VERSION = 2
_DOCUMENT = "pmle.json"
_FROM_TEXT: dict[str, Callable[[str], object]] = {
    "$float": float,
    "$date": datetime.date.fromisoformat,
    "$datetime": datetime.datetime.fromisoformat,
}


def _encoded(value: Any, arrays: list[np.ndarray]) -> object:
    def each(items: Iterable[object]) -> list[object]:
        return [_encoded(item, arrays) for item in items]

    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"$array": str(len(arrays) - 1)}
    if scipy.sparse.issparse(value):
        return {"$sparse": each([value.shape, value.data, value.indices, value.indptr])}
    if isinstance(value, dict):
        if all(isinstance(key, str) and key[:1] != "$" for key in value):
            return dict(zip(value, each(value.values()), strict=True))
        return {"$dict": each(map(list, value.items()))}
    if isinstance(value, tuple | list):
        return each(value) if isinstance(value, list) else {"$tuple": each(value)}
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, datetime.date):
        return {
            f"${'datetime' if isinstance(value, datetime.datetime) else 'date'}": value.isoformat()
        }
    if not (value is None or isinstance(value, str | int | float)):
        raise ValueError(f"{value!r} cannot be saved: labels must be text, numbers or dates")
    return value


def write(
    path: str | os.PathLike[str], kind: str, content: dict[str, Any], *, compress: bool = True
) -> None:
    """Write a file of this kind, whole or not at all."""
    arrays: list[np.ndarray] = []
    document = {"version": VERSION, "kind": kind, "content": _encoded(content, arrays)}
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    try:
        with _replacing(Path(path)) as file, zipfile.ZipFile(file, "w", method) as archive:
            archive.writestr(_DOCUMENT, json.dumps(document, allow_nan=False))
            for k, array in enumerate(arrays):
                with archive.open(f"{k}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that, once written, replaces the one at this path or behind this link."""
    if path.exists() and not path.is_file():  # a pipe or a device must stay what it is
        with path.open("wb") as file:
            yield file
        return
    path = Path(os.path.realpath(path))
    partial = path.with_name(f".pmle-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str], *kinds: str) -> tuple[str, dict[str, Any]]:
    """The kind of a file, which must be one of these, and its content with its "version"."""

    def decoded(item: dict[str, Any]) -> object:
        if "$array" in item:
            with archive.open(f"{item['$array']}.npy") as member:
                return np.load(member, allow_pickle=False)
        for tag in item.keys() & _FROM_TEXT.keys():
            return _FROM_TEXT[tag](item[tag])
        if "$sparse" in item:
            matrix = scipy.sparse.csr_array(tuple(item["$sparse"][1:]), item["$sparse"][0])
            matrix.check_format()
            return matrix
        return tuple(item["$tuple"]) if "$tuple" in item else dict(item.get("$dict", item))

    with Path(path).open("rb") as file:
        began = file.read(30 + len(_DOCUMENT)).endswith(_DOCUMENT.encode())
        try:
            with zipfile.ZipFile(file) as archive:
                text = archive.read(_DOCUMENT)
                version, kind = (json.loads(text)[name] for name in ("version", "kind"))
                if version <= VERSION and kind in kinds:
                    content = json.loads(text, object_hook=decoded)["content"]
                    return kind, content | {"version": version}
        except _DAMAGE as error:
            cause = "is cut short or damaged" if began else "is not a pmle file, or is cut short"
            raise ValueError(f"{path} {cause} ({error})") from None
    if version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than this pmle reads "
            f"({VERSION}): upgrade pmle"
        )
    raise ValueError(f"{path} holds a {kind}, not a {kinds[0]}")


_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)
