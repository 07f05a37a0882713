"""HDF5 files in memory: one JSON attribute, and arrays in zstandard chunks that need no filter plugin here."""

import io
import itertools
import math
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import numpy as np
import zstandard

from goldens import limits
from goldens.arrays import dtypes
from goldens.arrays.content import Array, raw_bytes
from goldens.errors import Corrupt

ZSTANDARD_FILTER = 32015
_ATTRIBUTE = "goldens"
_CHUNK_BYTES = 1 << 20
_HDF5_ERRORS = (OSError, KeyError, ValueError, TypeError, RuntimeError, zstandard.ZstdError)


class _Zstandard(threading.local):
    """Its contexts are worth reusing, and not safe to share between threads."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_zstd = _Zstandard()


def write(description: bytes, arrays: Mapping[str, Array]) -> bytes:
    buffer = io.BytesIO()
    # v110 checksums its metadata, and every HDF5 since 1.10 opens it.
    with h5py.File(buffer, "w", libver=("v110", "v110")) as file:
        file.attrs[_ATTRIBUTE] = np.bytes_(description)
        for name, array in arrays.items():
            _write_array(file, name, array)
    return buffer.getvalue()


def _write_array(file: Any, name: str, array: Array) -> None:
    if dtypes.is_foreign(dtypes.name_of(array.dtype)):
        array = array.view(f"u{array.itemsize}")
    if array.ndim == 0 or array.size == 0:
        file.create_dataset(name, data=array, track_times=False)
        return
    chunk = _chunk_shape(array.shape, array.itemsize)
    corners = list(_corners(array.shape, chunk))
    sample = _padded(array, corners[len(corners) // 2], chunk)
    shuffle = sample.size > 1024 and len(_zstd.compress(_shuffled(sample, array.itemsize))) < len(
        _zstd.compress(sample.data)
    )
    dataset = file.create_dataset(
        name,
        array.shape,
        array.dtype,
        chunks=chunk,
        shuffle=shuffle,
        compression=ZSTANDARD_FILTER,
        compression_opts=(1,),
        allow_unknown_filter=True,
        track_times=False,
    )
    for corner in corners:
        raw = _padded(array, corner, chunk)
        dataset.id.write_direct_chunk(corner, _zstd.compress(_shuffled(raw, array.itemsize) if shuffle else raw.data))


def _chunk_shape(shape: tuple[int, ...], item_size: int) -> tuple[int, ...]:
    """Whole trailing axes, so that a chunk is one run of memory."""
    room, chunk = _CHUNK_BYTES // item_size, []
    for size in reversed(shape):
        chunk.append(max(1, min(size, room)))
        room //= size
    return tuple(reversed(chunk))


def _corners(shape: tuple[int, ...], chunk: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*(range(0, size, step) for size, step in zip(shape, chunk)))


def _region(corner: tuple[int, ...], chunk: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(start, start + step) for start, step in zip(corner, chunk))


def _padded(array: Array, corner: tuple[int, ...], chunk: tuple[int, ...]) -> Array:
    block = array[_region(corner, chunk)]
    if block.shape != chunk:
        block = np.pad(block, [(0, full - size) for full, size in zip(chunk, block.shape)])
    return raw_bytes(block)


def _shuffled(raw: Array, item_size: int) -> bytes:
    return raw.reshape(-1, item_size).T.tobytes()


class Reader:
    """Parses the very bytes whose digest was checked, and refuses whatever could reach outside them."""

    def __init__(self, content: bytes, name: str) -> None:
        self._name = name
        try:
            self._file = h5py.h5f.open_file_image(content)
            attribute = h5py.h5a.open(self._file, _ATTRIBUTE.encode())
            kind = attribute.get_type()
            if kind.get_class() != h5py.h5t.STRING or kind.is_variable_str() or attribute.shape != ():
                raise ValueError("its description is not a fixed-length string")
            if kind.get_size() > len(content):
                raise ValueError("its description is longer than the file")
            text = np.empty((), f"S{kind.get_size()}")
            attribute.read(text, kind)
        except _HDF5_ERRORS as error:
            raise self.damaged(error) from None
        self.description: bytes = text.item()

    def damaged(self, cause: object) -> Corrupt:
        return Corrupt(f"{self._name} is damaged ({cause}); restore it from a good copy, or record it again")

    def read(self, name: str, dtype: str) -> Array:
        try:
            if self._file.links.get_info(name.encode()).type != h5py.h5l.TYPE_HARD:
                raise ValueError(f"'{name}' is a link")
            return self._read(h5py.h5d.open(self._file, name.encode()), dtypes.to_numpy(dtypes.canonical(dtype)))
        except _HDF5_ERRORS as error:
            raise self.damaged(error) from None

    def _read(self, dataset: Any, dtype: np.dtype[Any]) -> Array:
        properties, kind, shape = dataset.get_create_plist(), dataset.get_type(), dataset.shape
        if properties.get_external_count() or properties.get_layout() == h5py.h5d.VIRTUAL:
            raise ValueError("a dataset lies in another file")
        if kind.get_size() != dtype.itemsize or kind.get_class() not in _NUMERIC_CLASSES or dataset.dtype.hasobject:
            raise ValueError(f"a dataset does not hold {dtype}")
        limits.DECOMPRESSED_BYTES.check(math.prod(shape) * dtype.itemsize, f"the size of a tensor in {self._name}")
        array = np.empty(shape, dtype)
        if properties.get_layout() == h5py.h5d.CHUNKED:
            _read_chunks(dataset, properties, array)
        elif array.size:
            if dataset.get_storage_size() != array.nbytes:
                raise ValueError("a dataset was never written")
            dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, array.view(f"V{dtype.itemsize}"), kind)
        return array


_NUMERIC_CLASSES = (h5py.h5t.INTEGER, h5py.h5t.FLOAT, h5py.h5t.ENUM, h5py.h5t.COMPOUND)


def _read_chunks(dataset: Any, properties: Any, array: Array) -> None:
    filters = [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]
    if filters not in ([ZSTANDARD_FILTER], [h5py.h5z.FILTER_SHUFFLE, ZSTANDARD_FILTER]):
        raise ValueError(f"a dataset has the filters {filters}")
    chunk = properties.get_chunk()
    size = math.prod(chunk) * array.itemsize
    for corner in _corners(array.shape, chunk):
        skipped_filters, frame = dataset.read_direct_chunk(corner)
        # The decompressor allocates whatever a frame declares.
        if skipped_filters or size > _CHUNK_BYTES or zstandard.frame_content_size(frame) != size:
            raise ValueError("a chunk has the wrong size")
        raw = np.frombuffer(_zstd.decompress(frame), np.uint8)
        if len(filters) == 2:
            raw = raw_bytes(raw.reshape(array.itemsize, -1).T)
        target = array[_region(corner, chunk)]
        target[...] = raw.view(array.dtype).reshape(chunk)[tuple(map(slice, target.shape))]
