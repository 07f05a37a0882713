"""Writing and reading HDF5 files in memory. ``golden_file.py`` builds the store's formats on this module.

Each file has one attribute, the *description* (JSON text), and any number of named arrays. An array is cut into chunks,
and each chunk is compressed with zstandard. This module does the compression itself, so HDF5 needs no filter plugin
here. Other programs can read the files with the usual zstandard plugin.
"""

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

ZSTANDARD_FILTER = 32015  # the filter number that HDF5 has registered for zstandard
_ATTRIBUTE = "goldens"
_CHUNK_BYTES = 1 << 20
_HDF5_ERRORS = (OSError, KeyError, ValueError, TypeError, RuntimeError, zstandard.ZstdError)


class _Zstandard(threading.local):
    """A compressor and a decompressor for each thread. They are worth reusing, but threads cannot share them."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_zstd = _Zstandard()


def write(description: bytes, arrays: Mapping[str, Array]) -> bytes:
    """Return the bytes of an HDF5 file that holds ``description``, and a dataset for each of ``arrays``."""
    buffer = io.BytesIO()
    # The v110 format has checksums on its metadata, and every HDF5 library since 1.10 opens it.
    with h5py.File(buffer, "w", libver=("v110", "v110")) as file:
        file.attrs[_ATTRIBUTE] = np.bytes_(description)
        for name, array in arrays.items():
            _write_array(file, name, array)
    return buffer.getvalue()


def _write_array(file: Any, name: str, array: Array) -> None:
    """Add ``array`` to the open HDF5 ``file``, in compressed chunks unless it is 0-d or empty.

    A dtype that NumPy itself lacks, such as bfloat16, is stored as unsigned integers with the same bits.
    """
    if dtypes.is_foreign(dtypes.name_of(array.dtype)):
        array = array.view(f"u{array.itemsize}")
    if array.ndim == 0 or array.size == 0:
        file.create_dataset(name, data=array, track_times=False)
        return
    chunk_shape = _chunk_shape(array.shape, array.itemsize)
    corners = list(_corners(array.shape, chunk_shape))
    # Use the byte shuffle only if it makes the middle chunk compress better.
    sample = _chunk_bytes(array, corners[len(corners) // 2], chunk_shape)
    shuffle = sample.size > 1024 and len(_zstd.compress(_shuffle_bytes(sample, array.itemsize))) < len(
        _zstd.compress(sample.data)
    )
    dataset = file.create_dataset(
        name,
        array.shape,
        array.dtype,
        chunks=chunk_shape,
        shuffle=shuffle,
        compression=ZSTANDARD_FILTER,
        compression_opts=(1,),
        allow_unknown_filter=True,
        track_times=False,
    )
    for corner in corners:
        raw = _chunk_bytes(array, corner, chunk_shape)
        dataset.id.write_direct_chunk(
            corner, _zstd.compress(_shuffle_bytes(raw, array.itemsize) if shuffle else raw.data)
        )


def _chunk_shape(shape: tuple[int, ...], item_size: int) -> tuple[int, ...]:
    """Return the shape of a chunk of at most ``_CHUNK_BYTES``.

    The last axes are filled first, so that a chunk is one contiguous run of a row-major array.
    """
    max_elements, chunk = _CHUNK_BYTES // item_size, []
    for size in reversed(shape):
        chunk.append(max(1, min(size, max_elements)))
        max_elements //= size
    return tuple(reversed(chunk))


def _corners(shape: tuple[int, ...], chunk_shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Return the index of the first element of each chunk, in row-major order."""
    return itertools.product(*(range(0, size, step) for size, step in zip(shape, chunk_shape)))


def _region(corner: tuple[int, ...], chunk_shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Return the slices that select the chunk that starts at ``corner``."""
    return tuple(slice(start, start + step) for start, step in zip(corner, chunk_shape))


def _chunk_bytes(array: Array, corner: tuple[int, ...], chunk_shape: tuple[int, ...]) -> Array:
    """Return the bytes of the chunk that starts at ``corner``. A chunk at the array's edge is padded with zeros."""
    block = array[_region(corner, chunk_shape)]
    if block.shape != chunk_shape:
        block = np.pad(block, [(0, full - size) for full, size in zip(chunk_shape, block.shape)])
    return raw_bytes(block)


def _shuffle_bytes(raw: Array, item_size: int) -> bytes:
    """Apply HDF5's byte shuffle: the first byte of every element, then the second byte of every element, and so on."""
    return raw.reshape(-1, item_size).T.tobytes()


class Reader:
    """Reads a file that ``write`` made, from its bytes in memory. The attribute ``description`` holds its JSON text.

    The caller checks the digest of the bytes first, and the same bytes are parsed here. Every HDF5 feature that could
    read data from outside them is refused: links, external datasets and virtual datasets.
    """

    def __init__(self, content: bytes, name: str) -> None:
        """Open ``content``, or raise ``Corrupt``. ``name`` names the file in messages."""
        self._name = name
        try:
            self._file = h5py.h5f.open_file_image(content)
            attribute = h5py.h5a.open(self._file, _ATTRIBUTE.encode())
            hdf5_type = attribute.get_type()
            if hdf5_type.get_class() != h5py.h5t.STRING or hdf5_type.is_variable_str() or attribute.shape != ():
                raise ValueError("its description is not a fixed-length string")
            if hdf5_type.get_size() > len(content):
                raise ValueError("its description is longer than the file")
            text = np.empty((), f"S{hdf5_type.get_size()}")
            attribute.read(text, hdf5_type)
        except _HDF5_ERRORS as error:
            raise self.damaged(error) from None
        self.description: bytes = text.item()

    def damaged(self, cause: object) -> Corrupt:
        """Return an error, for the caller to raise, that says that this file is damaged because of ``cause``."""
        return Corrupt(f"{self._name} is damaged ({cause}); restore it from a good copy, or record it again")

    def read(self, name: str, dtype: str) -> Array:
        """Return the dataset ``name`` as an array of ``dtype``. Raises ``Corrupt`` if it is missing or damaged."""
        try:
            if self._file.links.get_info(name.encode()).type != h5py.h5l.TYPE_HARD:
                raise ValueError(f"'{name}' is a link")
            return self._read(h5py.h5d.open(self._file, name.encode()), dtypes.to_numpy(dtypes.canonical(dtype)))
        except _HDF5_ERRORS as error:
            raise self.damaged(error) from None

    def _read(self, dataset: Any, dtype: np.dtype[Any]) -> Array:
        """Check an open dataset and return its values. Raises ``ValueError`` if it is not safe to read as ``dtype``."""
        properties, hdf5_type, shape = dataset.get_create_plist(), dataset.get_type(), dataset.shape
        if properties.get_external_count() or properties.get_layout() == h5py.h5d.VIRTUAL:
            raise ValueError("a dataset lies in another file")
        if (
            hdf5_type.get_size() != dtype.itemsize
            or hdf5_type.get_class() not in _NUMERIC_CLASSES
            or dataset.dtype.hasobject
        ):
            raise ValueError(f"a dataset does not hold {dtype}")
        limits.DECOMPRESSED_BYTES.check(math.prod(shape) * dtype.itemsize, f"the size of a tensor in {self._name}")
        array = np.empty(shape, dtype)
        if properties.get_layout() == h5py.h5d.CHUNKED:
            _read_chunks(dataset, properties, array)
        elif array.size:
            if dataset.get_storage_size() != array.nbytes:
                raise ValueError("a dataset was never written")
            dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, array.view(f"V{dtype.itemsize}"), hdf5_type)
        return array


_NUMERIC_CLASSES = (h5py.h5t.INTEGER, h5py.h5t.FLOAT, h5py.h5t.ENUM, h5py.h5t.COMPOUND)


def _read_chunks(dataset: Any, properties: Any, array: Array) -> None:
    """Fill ``array`` from a chunked dataset. ``properties`` is the dataset's HDF5 creation property list."""
    filters = [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]
    if filters not in ([ZSTANDARD_FILTER], [h5py.h5z.FILTER_SHUFFLE, ZSTANDARD_FILTER]):
        raise ValueError(f"a dataset has the filters {filters}")
    chunk_shape = properties.get_chunk()
    chunk_bytes = math.prod(chunk_shape) * array.itemsize
    for corner in _corners(array.shape, chunk_shape):
        skipped_filters, frame = dataset.read_direct_chunk(corner)
        # The decompressor allocates as much memory as a frame declares, so check that size first.
        if skipped_filters or chunk_bytes > _CHUNK_BYTES or zstandard.frame_content_size(frame) != chunk_bytes:
            raise ValueError("a chunk has the wrong size")
        raw = np.frombuffer(_zstd.decompress(frame), np.uint8)
        if len(filters) == 2:  # undo the byte shuffle
            raw = raw_bytes(np.stack(list(raw.reshape(array.itemsize, -1)), axis=1))  # faster than a transposed copy
        target = array[_region(corner, chunk_shape)]
        target[...] = raw.view(array.dtype).reshape(chunk_shape)[tuple(map(slice, target.shape))]
