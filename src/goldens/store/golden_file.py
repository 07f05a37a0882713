"""Goldens, stored inputs and saved outputs as HDF5 files."""

from collections.abc import Mapping

import msgspec

from goldens.arrays.content import Array, content_digest, raw_bytes
from goldens.arrays.dtypes import name_of
from goldens.compare.call import Golden
from goldens.errors import Corrupt, check_format
from goldens.model.golden import GOLDEN_FORMAT, Expectation, GoldenMeta
from goldens.model.tasks import Blob
from goldens.store import hdf5


class _Versioned(msgspec.Struct):
    format: int


_version_decoder = msgspec.json.Decoder(_Versioned)
_meta_decoder = msgspec.json.Decoder(GoldenMeta)


def dataset_name(index: int, fact: str | None = None) -> str:
    return f"tensor{index}.{fact}" if fact else f"tensor{index}"


def write_golden(meta: GoldenMeta, arrays: Mapping[str, Array]) -> bytes:
    return hdf5.write(msgspec.json.encode(meta), arrays)


def _open(blob: Blob) -> hdf5.Reader:
    reader = hdf5.Reader(blob.read(), blob.name)
    try:
        check_format(_version_decoder.decode(reader.description).format, GOLDEN_FORMAT, blob.name)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise reader.damaged(error) from None
    return reader


def _meta(reader: hdf5.Reader) -> GoldenMeta:
    try:
        return _meta_decoder.decode(reader.description)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise reader.damaged(error) from None


def read_meta(blob: Blob) -> GoldenMeta:
    return _meta(_open(blob))


class GoldenFile(Golden):
    def __init__(self, blob: Blob, case_hash: str, outputs_digest: str) -> None:
        """Opens a golden, and checks that it is the one that its manifest line describes."""
        self._reader = _open(blob)
        self.meta = _meta(self._reader)
        if self.meta.hash != case_hash or self.meta.outputs_digest() != outputs_digest:
            raise Corrupt(f"{blob.name} does not match its manifest line; restore the manifest from a good copy")

    def array(self, tensor: Expectation, fact: str | None = None) -> Array:
        index = next(index for index, known in enumerate(self.meta.tensors) if known is tensor)
        array = self._reader.read(dataset_name(index, fact), tensor.facts[fact] if fact else tensor.dtype)
        if not fact and array.shape != tensor.shape:
            raise self._reader.damaged(f"{tensor.name} has the wrong shape")
        return array


def write_input(values: Array) -> bytes:
    """Plain bytes, which tensors of any dtype and shape may share. Rows of one element let shuffling help."""
    words = raw_bytes(values).view(f"u{min(values.itemsize, 8)}")
    description = msgspec.json.encode({"format": GOLDEN_FORMAT, "dtype": words.dtype.name})
    return hdf5.write(description, {"data": words})


def read_input(blob: Blob, digest: str) -> Array:
    reader = _open(blob)
    values = raw_bytes(reader.read("data", str(msgspec.json.decode(reader.description).get("dtype"))))
    if content_digest(values) != digest:
        raise reader.damaged("its content is not what its name says")
    return values


def write_outputs(case: str, mode: str, arrays: Mapping[str, Array]) -> bytes:
    """What a device gave for a failing case."""
    tensors = [{"name": name, "dtype": name_of(array.dtype), "shape": array.shape} for name, array in arrays.items()]
    description = msgspec.json.encode({"format": GOLDEN_FORMAT, "case": case, "mode": mode, "tensors": tensors})
    return hdf5.write(description, {dataset_name(index): array for index, array in enumerate(arrays.values())})
