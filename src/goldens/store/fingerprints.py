"""Digests of code on disk. They guard against accidents, at the disk's speed."""

import os
from collections.abc import Iterator

import xxhash

GONE = "gone"
_LARGE_BYTES = 32 << 20
_HEAD_BYTES = 64 << 10
_BLOCK_BYTES = 1 << 20
_BUILD_ID_NOTE = b"\x03\x00\x00\x00GNU\x00"  # what follows it is the linker's digest of the whole library


def of_code(kind: str, path: str) -> str:
    return {"package": of_package, "kernels": of_folder}.get(kind, of_file)(path)


def of_dependency(path: str) -> str:
    """Return the digest of a file. For `FOLDER/*.npy`, it is that of the names in the folder that end so."""
    folder, star, suffix = path.rpartition("/*")
    if not star:
        return of_file(path)
    try:
        names = [it for it in os.listdir(folder) if it.endswith(suffix) and not it.startswith((".", "__"))]
    except OSError:
        return GONE
    return xxhash.xxh3_64_hexdigest(os.fsencode("/".join(sorted(names))))


def of_text(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())


def of_file(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            head, size = file.read(_HEAD_BYTES), os.fstat(file.fileno()).st_size
            digest = xxhash.xxh3_64(head)
            if size > _LARGE_BYTES and head.startswith(b"\x7fELF") and _BUILD_ID_NOTE in head:
                digest.update(str(size).encode())
            else:
                while size > _HEAD_BYTES and (block := file.read(_BLOCK_BYTES)):
                    digest.update(block)
    except OSError:
        return GONE
    return digest.hexdigest()


def of_package(folder: str) -> str:
    """All its code, loaded or not, so that what it imports later is covered too."""
    return _of_files(folder, [name for name in _files(folder) if name.endswith((".py", ".so")) or ".so." in name])


def of_folder(folder: str) -> str:
    return _of_files(folder, list(_files(folder)))


def _of_files(folder: str, names: list[str]) -> str:
    return of_text("".join(f"{name} {of_file(f'{folder}/{name}')}\n" for name in sorted(names))) if names else GONE


def _files(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [it for it in folders if it not in ("__pycache__", "include") and not it.startswith(".")]
        yield from (f"{parent[len(folder) + 1 :]}/{name}".lstrip("/") for name in names)
