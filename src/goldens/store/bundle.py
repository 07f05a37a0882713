"""A bundle: an uncompressed ZIP file with a store's layout, an index of digests, and a digest of the whole."""

import hashlib
import os
import re
import struct
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import msgspec

from goldens.errors import Corrupt, check_format
from goldens.model.tasks import Blob

BUNDLE_FORMAT = 1
_INDEX = "bundle.json"
_SEAL = b"goldens sha256 "  # the ZIP comment: this, then the digest of every byte before the digest
_LOCAL_HEADER = struct.Struct("<26xHH")


class _Index(msgspec.Struct):
    format: int
    baseline: str = ""
    files: dict[str, str] = {}  # SHA-256 of every member but the goldens, whose manifests hold theirs


def write_bundle(file: BinaryIO, baseline: str, members: Iterable[tuple[str, bytes]]) -> None:
    """The same members give the same bytes, on any machine and day."""
    index = _Index(BUNDLE_FORMAT, baseline, {})
    with zipfile.ZipFile(file, "w") as archive:

        def add(name: str, content: bytes) -> None:
            info = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
            info.create_system, info.external_attr = 3, 0o100644 << 16
            archive.writestr(info, content)

        for name, content in members:
            add(name, content)
            if not name.startswith("objects/"):
                index.files[name] = hashlib.sha256(content).hexdigest()
        add(_INDEX, msgspec.json.encode(index))
        archive.comment = _SEAL + b"0" * 64
    file.write(_digest_before_seal(file))


def _digest_before_seal(file: BinaryIO) -> bytes:
    """Leaves the file positioned at the seal's digest."""
    left, digest = file.seek(0, os.SEEK_END) - 64, hashlib.sha256()
    file.seek(0)
    while left > 0 and (block := file.read(min(left, 1 << 20))):
        digest.update(block)
        left -= len(block)
    return digest.hexdigest().encode()


class Bundle:
    """Reads members in place. Nothing is extracted, so no member's name is ever used as a path."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._absolute = str(path.absolute())
        try:
            with zipfile.ZipFile(path) as archive:
                if not re.fullmatch(_SEAL + rb"[0-9a-f]{64}", archive.comment):
                    raise ValueError("its last bytes are missing or changed")
                if archive.getinfo(_INDEX).compress_type != zipfile.ZIP_STORED:
                    raise ValueError(f"{_INDEX} is compressed")
                self._index = msgspec.json.decode(archive.read(_INDEX), type=_Index)
                self._members = {info.filename: (info.header_offset, info.file_size) for info in archive.infolist()}
        except Exception as error:  # zipfile answers damage with a dozen kinds of exception
            Blob(str(path), path=self._absolute, size=64).read()  # names a Git LFS pointer as that
            raise self._damaged(f"it is cut off, damaged or no bundle: {error}") from None
        check_format(self._index.format, BUNDLE_FORMAT, str(path))
        self.baseline = self._index.baseline
        self._file = os.open(path, os.O_RDONLY)

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            os.close(self._file)

    def names(self, folder: str) -> list[str]:
        prefix = f"{folder}/"
        return sorted(
            {name.removeprefix(prefix).split("/")[0] for name in self._index.files if name.startswith(prefix)}
        )

    def read(self, name: str) -> bytes | None:
        return self.blob(name).read() if name in self._index.files else None

    def blob(self, name: str, sha256: str = "") -> Blob:
        label, sha256 = f"{name} in {self.path}", sha256 or self._index.files.get(name, "")
        try:
            offset, size = self._members[name]
            lengths = _LOCAL_HEADER.unpack(os.pread(self._file, _LOCAL_HEADER.size, offset))
        except (KeyError, OSError, OverflowError, struct.error):
            return Blob(label, sha256, data=b"")  # fails its digest, as any other damage does
        return Blob(label, sha256, self._absolute, offset + _LOCAL_HEADER.size + sum(lengths), size)

    def check_seal(self) -> None:
        with self.path.open("rb") as file:
            if _digest_before_seal(file) != file.read():
                raise self._damaged("its bytes do not match the SHA-256 at its end")

    def _damaged(self, cause: str) -> Corrupt:
        return Corrupt(f"{self.path} is damaged ({cause}); copy it again, or make it anew with `goldens pack`")
