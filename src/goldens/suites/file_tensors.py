"""Tensors that a TOML suite takes from files, as in ``{ file = "x.npy" }``.

Before a case is parsed, each such table is replaced by one that has the file's values. So the values enter the case
hash, and a case goes stale when its file changes. ``record`` copies the values into the store, and lists them in
``evaluated/<suite>.files``. That list is used where a file is absent, as in another clone of the store.
"""

from __future__ import annotations

import base64
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from goldens.arrays import dtypes
from goldens.errors import GoldensError
from goldens.model.ops import GIVEN
from goldens.model.values import INLINE_BYTES, CaseDict
from goldens.store.store import Store
from goldens.suites.tensors import SOURCES

if TYPE_CHECKING:
    from goldens.arrays.content import Array


class _Request(msgspec.Struct, frozen=True, order=True):
    """The keys of a tensor's table that decide its values. ``key`` and ``dtype`` are "" if they are not given."""

    file: str
    key: str
    dtype: str


class _Line(msgspec.Struct):
    """One line of the list: a request, and the table with its values."""

    request: _Request
    tensor: dict[str, Any]


def list_file(suite: str) -> str:
    """Return the path of the list of the tensors that ``suite`` takes from files, relative to the store."""
    return f"evaluated/{suite}.files"


def literal_table(values: Array) -> CaseDict:
    """Return the table of a tensor with these ``values``. If it has ``stored``, the caller must store them."""
    from goldens.arrays.content import content_digest

    table = {"shape": list(values.shape), "dtype": dtypes.canonical(dtypes.name_of(values.dtype))}
    if values.nbytes <= INLINE_BYTES:
        return table | {"data": base64.b64encode(values.tobytes()).decode()}
    return table | {"stored": content_digest(values)}


class FileTensors:
    """Reads the files that the cases of one ``suite`` of ``store`` name.

    Attributes:
        absent: The files that are not on this machine, and whose values come from the store.
    """

    def __init__(self, store: Store, suite: str) -> None:
        self._store, self._suite = store, suite
        self._tables: dict[_Request, CaseDict] = {}
        self.absent: list[str] = []

    def resolve(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return the ``fields`` of a case, with the values of a file in each tensor that names one.

        Raises ``GoldensError`` if a file cannot be read, or does not fit the other keys of its tensor.
        """
        resolved = dict(fields)
        if "args" in fields:
            resolved["args"] = self._resolve_value(fields["args"])
        if isinstance(kwargs := fields.get("kwargs"), dict):
            resolved["kwargs"] = {key: self._resolve_value(value) for key, value in kwargs.items()}
        if isinstance(reference := fields.get("reference"), dict) and GIVEN in reference:
            resolved["reference"] = reference | {GIVEN: self._resolve_value(reference[GIVEN])}
        return resolved

    def _resolve_value(self, value: Any) -> Any:
        """Do as ``resolve`` for one argument."""
        match value:
            case list():
                return list(map(self._resolve_value, value))
            case {"file": _}:
                return self._resolve_tensor(value)
            case {"tuple": items}:
                return value | {"tuple": self._resolve_value(items)}
            case {"dict": dict(items)}:
                return value | {"dict": {key: self._resolve_value(item) for key, item in items.items()}}
        return value

    def _resolve_tensor(self, table: CaseDict) -> CaseDict:
        """Return a tensor's ``table`` with the file's shape, dtype and values in place of ``file`` and ``key``."""
        name, key = table["file"], table.get("key", "")
        if not isinstance(name, str) or not name or "\0" in name or type(key) not in (str, int):
            raise GoldensError("file must be a path such as 'x.npy', and key the name of a tensor in it")
        if extra := next((other for other in (*SOURCES, "seed", "put") if other in table), None):
            raise GoldensError(f"{name} gives the tensor's values, so {extra} cannot go with file; remove one")
        request = _Request(name, str(key), dtypes.canonical(table["dtype"]) if "dtype" in table else "")
        if request not in self._tables:
            self._tables[request] = self._table_for(request)
        found = self._tables[request]
        if table.get("shape", found.get("shape")) != found.get("shape"):
            raise GoldensError(f"{name} has the shape {found.get('shape')}, not {table['shape']}; remove shape")
        return {other: item for other, item in table.items() if other not in ("file", "key")} | found

    def _table_for(self, request: _Request) -> CaseDict:
        """Return the table with the values of a file, or the recorded table if the file is not on this machine."""
        if path := self._locate(request.file):
            return literal_table(_read(path, request))
        if request not in self._recorded:
            raise GoldensError(
                f"there is no file {request.file}; put it in {self._store.label('cases')}, or fix the path"
            )
        self.absent += [request.file] * (request.file not in self.absent)
        return self._recorded[request]

    def _locate(self, name: str) -> Path | None:
        """Return the file ``name``, from cases/, the store, the store's parent or the current folder, or None."""
        store = self._store.path.absolute()
        relative = os.path.expanduser(name.replace("\\", "/"))
        candidates = (folder / relative for folder in (store / "cases", store, store.parent, Path.cwd()))
        found = list({os.path.realpath(path): path for path in candidates if os.path.isfile(path)}.values())
        if len(found) > 1:
            raise GoldensError(f"{name} could mean {found[0]} or {found[1]}; rename one, or write a longer path")
        return found[0] if found else None

    @cached_property
    def _recorded(self) -> dict[_Request, CaseDict]:
        """The tables in the store's list. Other lines, such as the markers of a merge conflict, are ignored.

        A request that a merge has left with two different tables is left out, since only its file can decide.
        """
        tables: dict[_Request, list[CaseDict]] = {}
        for text in (self._store.files.read(list_file(self._suite)) or b"").splitlines():
            with suppress(msgspec.DecodeError, UnicodeError):
                line = msgspec.json.decode(text, type=_Line)
                tables.setdefault(line.request, []).append(line.tensor)
        return {request: same[0] for request, same in tables.items() if same.count(same[0]) == len(same)}

    def list_text(self) -> bytes:
        """Return the content of the store's list for the tensors that were resolved. It is empty if there are none."""
        return msgspec.json.Encoder().encode_lines(_Line(key, self._tables[key]) for key in sorted(self._tables))

    def stored(self) -> list[str]:
        """Return the digests of the resolved tensors that are too large to be written inside a case."""
        return sorted({table["stored"] for table in self._tables.values() if "stored" in table})

    def values_of(self, digest: str) -> Array:
        """Read the tensor with this ``digest`` again. Raises ``GoldensError`` if its file is gone or has changed."""
        requests = [request for request, table in self._tables.items() if table.get("stored") == digest]
        for request in requests:
            if path := self._locate(request.file):
                values = _read(path, request)
                if literal_table(values).get("stored") == digest:
                    return values
        raise GoldensError(f"the store lacks the values of {requests[0].file}, which is gone or changed; restore it")


def _read(path: Path, request: _Request) -> Array:
    """Return the values that ``request`` asks for from the file at ``path``.

    A floating-point dtype rounds them. Any other dtype must hold them exactly.
    """
    import numpy as np

    from goldens.arrays.tensor_files import read_tensor

    values = read_tensor(path, request.key or None).values
    name, wanted = dtypes.name_of(values.dtype), request.dtype
    if wanted and dtypes.is_foreign(wanted) and name == f"void{8 * dtypes.ITEM_SIZES[wanted]}":
        return values.view(dtypes.to_numpy(wanted))  # NumPy saves bfloat16 and float8 as bytes with no dtype
    if name not in dtypes.ITEM_SIZES:
        remedy = "give its dtype, such as dtype = 'bfloat16'" if name in ("void8", "void16") else "save numbers in it"
        raise GoldensError(f"{path} holds values of {values.dtype}, which is no dtype of torch; {remedy}")
    if wanted in ("", name):
        return values
    if dtypes.PACKED_FLOAT4 not in (name, wanted) and ("complex" not in name or "complex" in wanted):
        with np.errstate(all="ignore"):
            source = values.astype(np.float32) if dtypes.is_foreign(name) else values
            converted = source.astype(dtypes.to_numpy(wanted))
            if dtypes.is_inexact(wanted) or np.array_equal(converted, source):
                return converted
    raise GoldensError(f"{path} holds {name} values that do not fit {wanted}; remove dtype")
