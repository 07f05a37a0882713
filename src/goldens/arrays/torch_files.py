"""Reading the tensors in a file from ``torch.save``, without torch and without unpickling.

Such a file is a ZIP archive. Its member ``data.pkl`` is a pickle that describes the tensors, and each storage is a
member of raw bytes. ``torch.load`` is not used for two reasons. The parent process never imports torch, and up to torch
2.5.1 even ``weights_only=True`` could be made to run code (CVE-2025-32434).

Here the pickle is only disassembled. Its opcodes build lists, dicts and descriptions of tensors. The names in it are
compared as text, and nothing is ever imported or called. tensor_files.py uses this module.
"""

import math
import pickletools
import zipfile
from typing import Any, NamedTuple

import numpy as np

from goldens import limits
from goldens.arrays import dtypes
from goldens.arrays.content import Array, strided
from goldens.errors import GoldensError

# The dtype of torch.<name>Storage, if it is not the name in lower case.
_STORAGE_DTYPES = {"Byte": "uint8", "Char": "int8", "ComplexFloat": "complex64", "ComplexDouble": "complex128"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "SHORT_BINBYTES")


class _Name(NamedTuple):
    """A class or function that the pickle refers to, such as "torch.FloatStorage"."""

    text: str


class _Storage(NamedTuple):
    """A storage that the pickle refers to. ``key`` names its member in the archive."""

    kind: _Name
    key: str
    device: str


class TensorRecord(NamedTuple):
    """Where a saved tensor lies in its storage. ``flags`` may set "conj" and "neg", torch's lazy bits."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    flags: dict[str, bool]


class TorchFile:
    """An open file from ``torch.save``. ``tensors`` has a record for each tensor in it, by key.

    A key is the tensor's path through dicts and lists, joined by dots. It is "" if the file is one bare tensor.
    Raises ``GoldensError`` if the file holds other objects, and any other exception if it is damaged.
    """

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._root = archive.namelist()[0].partition("/")[0]
        if f"{self._root}/byteorder" in archive.namelist() and self._read("byteorder") != b"little":
            raise GoldensError("it was saved on a big-endian machine; save the tensor as .npy")
        self.tensors: dict[str, TensorRecord] = {}
        self._collect(_plain_data(self._read("data.pkl")), (), set())

    def _collect(self, value: Any, path: tuple[str, ...], seen: set[int]) -> None:
        """Add the tensors in ``value`` to ``tensors``. ``seen`` has the containers that were searched already."""
        if isinstance(value, TensorRecord):
            self.tensors[".".join(path)] = value
        elif isinstance(value, (dict, list, tuple)) and id(value) not in seen:
            seen.add(id(value))
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._collect(item, (*path, str(key)), seen)

    def _read(self, name: str) -> bytes:
        """Return the content of a member, after checking its size and its CRC."""
        member = self._archive.getinfo(f"{self._root}/{name}")
        limits.DECOMPRESSED_BYTES.check(member.file_size, "the size of a storage in it")
        return self._archive.read(member)

    def values(self, tensor: TensorRecord) -> tuple[Array, bool]:
        """Return the values of ``tensor``, and whether its storage holds more than those."""
        dtype = dtypes.to_numpy(tensor.dtype)
        limits.TENSOR_BYTES.check(math.prod(tensor.shape) * dtype.itemsize, "the size of its tensor in bytes")
        storage = np.frombuffer(self._read(f"data/{tensor.storage.key}"), np.uint8).view(dtype)
        values = strided(storage, tensor.shape, tensor.strides, tensor.offset)  # NumPy checks the bounds
        values = np.asarray(values.conj()) if tensor.flags.get("conj") else values
        return np.asarray(-values) if tensor.flags.get("neg") else values, storage.size > values.size


def _plain_data(pickled: bytes) -> Any:
    """Return the containers, constants and ``TensorRecord`` objects that a pickle describes."""
    stack: list[Any] = []
    outer_stacks: list[list[Any]] = []  # the stack before each open MARK
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(pickled):
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case name if name in _CONSTANTS or name in _LITERALS:
                stack.append(_CONSTANTS.get(name, argument))
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if opcode.name == "EMPTY_LIST" else {})
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                outer_stacks.append(stack)
                stack = []
            case "TUPLE" | "APPENDS" | "SETITEMS":
                items, stack = stack, outer_stacks.pop()
                _add_items(opcode.name, items, stack)
            case "TUPLE1" | "TUPLE2" | "TUPLE3" | "APPEND" | "SETITEM":
                count = {"APPEND": 1, "SETITEM": 2}.get(opcode.name) or int(opcode.name[-1])
                _add_items(opcode.name, [stack.pop() for _ in range(count)][::-1], stack)
            case "GLOBAL":
                stack.append(_Name(str(argument).replace(" ", ".")))
            case "STACK_GLOBAL":
                stack[-2:] = [_Name(".".join(stack[-2:]))]
            case "BINPERSID":
                stack.append(_Storage(*stack.pop()[1:4]))
            case "REDUCE":
                stack[-2:] = [_rebuild(*stack[-2:])]
            case "BUILD":  # sets an attribute, such as the version numbers of a state dict
                stack.pop()
            case _:
                raise _refusal(next((item.text for item in reversed(stack) if isinstance(item, _Name)), opcode.name))
    return stack.pop()


def _add_items(opcode: str, items: list[Any], stack: list[Any]) -> None:
    """Push ``items`` as a tuple, or add them to the list or dict on top of ``stack``, as ``opcode`` says."""
    if opcode.startswith("TUPLE"):
        stack.append(tuple(items))
    elif opcode.startswith("APPEND"):
        stack[-1].extend(items)
    else:
        stack[-1].update(zip(map(str, items[::2]), items[1::2]))


def _rebuild(function: _Name, arguments: tuple[Any, ...]) -> Any:
    """Return the data that stands for a call of ``function``, which must be one that only describes data."""
    match function.text, arguments:
        case "collections.OrderedDict", ():
            return {}
        case "torch.Size", (sizes,):
            return sizes
        case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state", (tensor, *_):
            return tensor
        case "torch._tensor._rebuild_from_type_v2", (inner, _Name("torch.Tensor"), inner_arguments, _):
            return _rebuild(inner, inner_arguments)
        case "torch._utils._rebuild_tensor_v2", (storage, offset, shape, strides, _, _, *flags):
            return TensorRecord(storage, offset, shape, strides, _dtype_of(storage), dict(*filter(None, flags)))
        case "torch._utils._rebuild_tensor_v3", (storage, offset, shape, strides, _, _, dtype, *flags):
            name = dtypes.canonical(dtype.text)
            return TensorRecord(storage, offset, shape, strides, name, dict(*filter(None, flags)))
        case "torch_npu.utils.storage._rebuild_npu_tensor", (storage, offset, shape, strides, *_):  # older torch_npu
            return TensorRecord(storage._replace(device="npu"), offset, shape, strides, _dtype_of(storage), {})
    raise _refusal(function.text)


def _dtype_of(storage: _Storage) -> str:
    name = storage.kind.text.rpartition(".")[2].removesuffix("Storage")
    return dtypes.canonical(_STORAGE_DTYPES.get(name, name))


def _refusal(what: str) -> GoldensError:
    return GoldensError(
        f"it holds a Python object ({what[:100]}), which is not loaded because that could run code; "
        "save only dense tensors, or dicts and lists of them"
    )
