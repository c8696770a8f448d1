"""pmle's file: a zip of one JSON document and NumPy arrays, with no pickle and no code.

In the document, {"$array": name} stands for the member `name`.npy, {"$tuple": [...]} for a tuple,
{"$dict": [[key, value], ...]} for a dict whose keys are not all text, and
{"$sparse": [shape, data, indices, indptr]} for a CSR matrix.
"""

import json
import os
import secrets
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

VERSION = 1
_DOCUMENT = "pmle.json"


def _encoded(value: Any, arrays: list[np.ndarray]) -> Any:
    def each(items: Any) -> list[Any]:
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
    if not (value is None or isinstance(value, str | int | float)):
        raise ValueError(f"{value!r} cannot be saved: labels must be text or numbers")
    return value


def write(path: Any, kind: str, content: dict[str, Any], *, compress: bool = True) -> None:
    """Write the file beside its place and then move it there, so that it is whole or absent."""
    path, arrays = Path(path), []  # type: ignore[var-annotated]
    document = {"version": VERSION, "kind": kind, "content": _encoded(content, arrays)}
    partial = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
            with zipfile.ZipFile(file, "w", method) as archive:
                archive.writestr(_DOCUMENT, json.dumps(document))
                for k, array in enumerate(arrays):
                    with archive.open(f"{k}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def read(path: Any, *kinds: str) -> tuple[str, dict[str, Any]]:
    """The kind of a file, which must be one of these, and its content."""

    def decoded(item: dict[str, Any]) -> Any:
        if "$array" in item:
            with archive.open(f"{item['$array']}.npy") as member:
                return np.load(member, allow_pickle=False)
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
                    return kind, json.loads(text, object_hook=decoded)["content"]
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
