"""Reading one tensor from a file that another program wrote: .npy, .npz, .pt or .safetensors.

This needs no torch, and no file can make it run code. Case files use it for ``{ file = ... }``, and so do the commands
that read msprobe's dumps.
"""

import json
import os
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from goldens import limits
from goldens.arrays import dtypes
from goldens.arrays.content import Array
from goldens.arrays.torch_files import TorchFile
from goldens.errors import Corrupt, GoldensError, Missing, check_keys, describe_exception, suggestion_for

_SAFETENSORS_DTYPES = {
    **{f"{sign}{bits}": f"{name}{bits}" for sign, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": dtypes.SCALE_FLOAT8, "C64": "complex64"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
}  # `dtypes.canonical` knows the other names, such as BF16


class SavedTensor(NamedTuple):
    """A tensor from a file. Only a .pt file gives the last two fields."""

    values: Array
    device: str = ""  # where it was when it was saved, such as "npu:0"
    is_part: bool = False  # it is a view of a larger tensor, which the file holds too


def read_tensor(path: Path, key: str | None = None) -> SavedTensor:
    """Return the tensor in the file at ``path``, whose extension gives its format. ``key`` picks one of several.

    Raises ``Missing`` if there is no such file, and ``Corrupt`` if it is damaged. Raises ``GoldensError`` for an
    unknown format or key, and for a file that holds Python objects.
    """
    if not os.path.isfile(path):
        raise Missing(f"{path} is missing; copy it again")
    try:
        check_keys([path.suffix.lower()], _READERS, "extension")
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise GoldensError("it is only a Git LFS pointer; run `git lfs pull`")
            file.seek(0)
            return _READERS[path.suffix.lower()](file, key)
    except GoldensError as error:
        raise GoldensError(f"cannot read {path}: {error}") from None
    except PermissionError:
        raise GoldensError(f"cannot read {path}: permission denied; check its owner and its mode") from None
    except Exception as error:  # the parsers of ZIP, pickle and NumPy's header raise many kinds
        cause = describe_exception(error, 120)
        raise Corrupt(f"{path} is damaged, or is no {path.suffix} file ({cause}); copy it again") from None


def _choose(key: str | None, keys: Collection[str]) -> str:
    """Return ``key`` if it is among the ``keys`` of a file's tensors, or the only one of those if ``key`` is None."""
    if not keys:
        raise GoldensError("it holds no tensor; name another file")
    if key is None and len(keys) > 1:
        raise GoldensError(f"it holds {len(keys):,} tensors, so name one with key; {suggestion_for('', keys)}")
    if key is not None and list(keys) == [""]:
        raise GoldensError("it holds one tensor, which has no name; remove key")
    check_keys([] if key is None else [key], keys)
    return next(iter(keys)) if key is None else key


def _read_npy(file: IO[bytes], key: str | None = None) -> SavedTensor:
    _choose(key, [""])
    try:
        values = np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise GoldensError(
            "it holds Python objects, which are not loaded because that could run code; save an array of numbers"
        ) from None
    return SavedTensor(values.astype(values.dtype.newbyteorder("="), copy=False))


def _read_npz(file: IO[bytes], key: str | None) -> SavedTensor:
    archive = zipfile.ZipFile(file)
    members = {member.filename[:-4]: member for member in archive.infolist() if member.filename.endswith(".npy")}
    member = members[_choose(key, members)]
    limits.DECOMPRESSED_BYTES.check(member.file_size, "the size of its array")
    return _read_npy(archive.open(member))


def _read_pt(file: IO[bytes], key: str | None) -> SavedTensor:
    if file.read(1) == b"\x80":
        raise GoldensError(
            "it is a bare pickle, as torch wrote before 1.6, and is not loaded because that could run code; "
            "save the tensor again with torch.save"
        )
    saved = TorchFile(zipfile.ZipFile(file))
    tensor = saved.tensors[_choose(key, saved.tensors)]
    values, is_part = saved.values(tensor)
    return SavedTensor(values, str(tensor.storage.device), is_part)


def _read_safetensors(file: IO[bytes], key: str | None) -> SavedTensor:
    """Read a file that has the length of a JSON header, that header, and then the bytes of all the tensors."""
    size = os.fstat(file.fileno()).st_size
    header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), size)))
    entry = header[_choose(key, header.keys() - {"__metadata__"})]
    dtype = dtypes.to_numpy(dtypes.canonical(_SAFETENSORS_DTYPES.get(entry["dtype"], entry["dtype"])))
    start, end = entry["data_offsets"]
    if not 0 <= start <= end <= size - file.tell():
        raise ValueError("it ends before its tensor does")
    file.seek(start, os.SEEK_CUR)
    return SavedTensor(np.frombuffer(file.read(end - start), np.uint8).view(dtype).reshape(entry["shape"]))


_READERS = {
    ".npy": _read_npy,
    ".npz": _read_npz,
    ".safetensors": _read_safetensors,
    **dict.fromkeys((".pt", ".pth", ".bin"), _read_pt),
}
