"""One file of a bundle: an uncompressed ZIP with an index, and a digest of the whole."""

import hashlib
import os
import re
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from goldens.errors import Corrupt
from goldens.model.tasks import Blob

_INDEX = "bundle.json"
_SEAL = b"goldens sha256 "  # the ZIP comment: this, then the digest of every byte before the digest
_DIGEST_LENGTH = 64
_FIRST_MEMBER = rb'PK\x03\x04.{26}format\.json\{"format": '
_LOCAL_HEADER = struct.Struct("<26xHH")


class Base(msgspec.Struct):
    """The file that an update builds on."""

    name: str
    seal: str


class Index(msgspec.Struct, omit_defaults=True):
    format: int
    baseline: str = ""
    files: dict[str, str] = {}  # SHA-256 of every member but the goldens, whose manifests hold theirs
    base: Base | None = None
    patched: dict[str, str] = {}  # SHA-256 of each file that is here as a patch, once that is applied
    removed: list[str] = []  # the base's files that are gone


@contextmanager
def writing_archive(file: BinaryIO, index: Index) -> Iterator[Callable[[str, bytes], None]]:
    """Gives what adds a member. `index` is written last, as it then is. The same members give the same bytes."""
    with zipfile.ZipFile(file, "w") as archive:

        def add(name: str, content: bytes) -> None:
            info = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
            info.create_system, info.external_attr = 3, 0o100644 << 16
            archive.writestr(info, content)

        yield add
        add(_INDEX, msgspec.json.encode(index))
        archive.comment = _SEAL + b"0" * _DIGEST_LENGTH
    file.write(_digest_before_seal(file))


def _digest_before_seal(file: BinaryIO) -> bytes:
    """Leaves the file positioned at the seal's digest."""
    left, digest = file.seek(0, os.SEEK_END) - _DIGEST_LENGTH, hashlib.sha256()
    file.seek(0)
    while left > 0 and (block := file.read(min(left, 1 << 20))):
        digest.update(block)
        left -= len(block)
    return digest.hexdigest().encode()


def seal_of(file: BinaryIO) -> str:
    """Return the digest at the end of a bundle's file, or nothing if the file does not end with one."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - len(_SEAL) - _DIGEST_LENGTH))
    found = re.fullmatch(_SEAL + rb"([0-9a-f]{64})", file.read())
    return found[1].decode() if found else ""


def is_bundle_file(path: Path) -> bool:
    """Tell a bundle or an update from any other ZIP file: by its seal, or if it was cut off, by its first member."""
    with path.open("rb") as file:
        return bool(re.match(_FIRST_MEMBER, file.read(128), re.DOTALL) or seal_of(file))


class Archive:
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
                self.seal = archive.comment.removeprefix(_SEAL).decode()
                self.index = msgspec.json.decode(archive.read(_INDEX), type=Index)
                self.members = {info.filename: (info.header_offset, info.file_size) for info in archive.infolist()}
        except Exception as error:  # zipfile answers damage with a dozen kinds of exception
            Blob(str(path), path=self._absolute, size=64).read()  # names a Git LFS pointer as that
            raise self._damaged(f"it is cut off, damaged or no bundle: {error}") from None
        self._file = os.open(path, os.O_RDONLY)

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            os.close(self._file)

    def blob(self, name: str, sha256: str) -> Blob:
        label = f"{name} in {self.path}"
        try:
            offset, size = self.members[name]
            lengths = _LOCAL_HEADER.unpack(os.pread(self._file, _LOCAL_HEADER.size, offset))
        except (KeyError, OSError, OverflowError, struct.error):
            return Blob(label, sha256, data=b"")  # fails its digest, as any other damage does
        return Blob(label, sha256, self._absolute, offset + _LOCAL_HEADER.size + sum(lengths), size)

    def listed(self, name: str) -> Blob:
        if name not in self.index.files:
            raise self._damaged(f"it lacks {name}")
        return self.blob(name, self.index.files[name])

    def check_seal(self) -> None:
        with self.path.open("rb") as file:
            if _digest_before_seal(file) != file.read():
                raise self._damaged("its bytes do not match the SHA-256 at its end")

    def _damaged(self, cause: str) -> Corrupt:
        return Corrupt(f"{self.path} is damaged ({cause}); copy it again, or make it anew with `goldens pack`")
