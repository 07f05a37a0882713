"""Finding msprobe's dumps under a folder, and reading their entries and tensors, also if a dump is damaged.

The format is that of ``mindstudio-probe`` 26.2. In an entry, a tensor is described by a *node*: a JSON object with its
``dtype``, its ``shape``, statistics such as ``Max``, and in ``data_name`` the file that holds its values, if any does.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from goldens.arrays import dtypes
from goldens.arrays.tensor_files import SavedTensor, read_tensor
from goldens.errors import Corrupt, GoldensError, Unrecordable, first_and_more
from goldens.model.values import Json

Node = dict[str, Any]

_INDEX_FILE, _TENSOR_FOLDER = "dump.json", "dump_tensor_data"
# The name of a call of torch's Python API. That of a module's call has its number last.
API_NAME = re.compile(r"(?!Module\.)(?P<prefix>[A-Z]\w*)\.(?P<function>[\w.]+?)\.\d+\.(?P<phase>forward|backward)")


@dataclass(eq=False)
class Dump:
    """One ``dump.json``, which holds one step of one process."""

    folder: Path
    place: str = ""  # among several dumps, the path that tells this one from the others, such as "step0/rank1"
    calls: dict[str, Json] = field(default_factory=dict)  # the entries of API calls by name, in the order of the run
    other_entries: int = 0  # the number of entries of modules and the like
    damage: str = ""  # says what is wrong with ``dump.json``, if anything is

    def case_name(self, call: str) -> str:
        """Return the name, without its suite, of the case for the entry ``call``."""
        return f"{self.place}/{call}" if self.place else call

    def is_at(self, place: str) -> bool:
        """Return whether the path of this dump ends with ``place``, the start of a case's name. "" fits every dump."""
        return not place or self._whole_place.endswith(f"/{place}")

    @cached_property
    def _whole_place(self) -> str:
        return _as_name(Path(os.path.abspath(self.folder)).parts)

    def tensor(self, node: Node) -> SavedTensor:
        """Return the saved tensor that ``node`` describes. ``has_values`` must be true of it.

        Raises:
            Unrecordable: If msprobe saved no values, or only some, as it does for some tensors by design.
            GoldensError: If the file is missing or damaged, or is not the tensor that ``node`` describes.
        """
        dtype, shape = dtype_of(node), tuple(node["shape"])
        if 0 in shape:
            return SavedTensor(np.empty(shape, dtypes.to_numpy(dtype)))
        if "/" in node["data_name"]:
            raise Corrupt(f"{self.folder / _INDEX_FILE} names a file outside {_TENSOR_FOLDER}; copy the dump again")
        path = self.folder / _TENSOR_FOLDER / node["data_name"]
        is_byte_float = dtypes.is_foreign(dtype) and dtype != "bfloat16"  # has no statistics, and is saved as it is
        if node.get("Max", 0) is None and not is_byte_float and not os.path.exists(path):
            raise Unrecordable("no saved values", "msprobe saves no tensor that is in the format FRACTAL_NZ")
        saved = read_tensor(path)
        found = dtypes.name_of(saved.values.dtype), saved.values.shape
        if found != (dtype, shape):
            raise Corrupt(
                f"{path} holds {found[0]} {list(found[1])}, but {_INDEX_FILE} says {dtype} {list(shape)}; "
                "copy both from one run"
            )
        if saved.is_part and not is_byte_float:
            raise Unrecordable("no saved values", "the setting slice cut one of its tensors, so dump without slice")
        return saved

    def device(self) -> str:
        """Return the kind of accelerator that the saved results were on, such as "npu". Otherwise return "cpu".

        This reads only the smallest result of each function.
        """
        smallest: dict[str, Node] = {}
        for name, entry in self.calls.items():
            function = name.rsplit(".", 2)[0]
            with suppress(AttributeError, KeyError, TypeError):
                for node in filter(has_values, tensor_nodes(entry["output"])):
                    smallest[function] = min(smallest.get(function, node), node, key=lambda one: np.prod(one["shape"]))
        for node in smallest.values():
            with suppress(GoldensError, KeyError, TypeError, ValueError):
                if (device := self.tensor(node).device.partition(":")[0]) not in ("", "cpu"):
                    return device
        return "cpu"

    def unlisted_calls(self) -> list[str]:
        """Return the API calls that have saved tensors but no entry, as when the process was killed."""
        with suppress(OSError):
            matches = map(API_NAME.match, os.listdir(self.folder / _TENSOR_FOLDER))
            return sorted({match[0] for match in matches if match} - self.calls.keys())
        return []

    def notes(self) -> list[str]:
        """Return a message if ``dump.json`` is whole, but does not list all the calls that were dumped."""
        if self.damage or not (unlisted := self.unlisted_calls()):
            return []
        return [
            f"{self.folder} is partial: {first_and_more(unlisted)} left tensors, but no entry in {_INDEX_FILE}; "
            "msprobe writes the last entries only when the script reaches debugger.stop()"
        ]


def is_tensor(value: Json) -> bool:
    """Return whether ``value``, a part of an entry, describes a tensor of any class."""
    return isinstance(value, dict) and "shape" in value and str(value.get("type")).endswith("Tensor")


def tensor_nodes(value: Json) -> Iterator[Node]:
    """Yield each node inside ``value``, a part of an entry."""
    return filter(is_tensor, leaves(value))


def leaves(value: Json) -> Iterator[Json]:
    """Yield the nodes, the other typed values and the nulls inside ``value``, in order."""
    if isinstance(value, list) or (isinstance(value, dict) and value and not isinstance(value.get("type"), str)):
        for item in value if isinstance(value, list) else value.values():
            yield from leaves(item)
    else:
        yield value


def dtype_of(node: Node) -> str:
    """Return the standard name of the dtype of a tensor. Raise ``Unrecordable`` if a case cannot hold it."""
    if (name := dtypes.find_name(node["dtype"])) is None:
        raise Unrecordable("unsupported dtype", f"goldens cannot hold a tensor of {node['dtype']}")
    return name


def has_values(node: Node) -> bool:
    """Return whether the dump should have the values of a tensor: it names a file, or the tensor is empty."""
    return str(node.get("data_name")).endswith(".pt") or 0 in node["shape"]


def find_dumps(path: Path) -> list[Dump]:
    """Return the dumps at or under ``path``, which may also be a ``dump.json``, in the order of their steps and ranks.

    Raises ``GoldensError`` if there is none. A dump that cannot be read, or only in part, has ``damage`` set.
    """
    root = path.parent if path.name == _INDEX_FILE and path.is_file() else path
    if not root.is_dir():
        raise GoldensError(f"--dump {path} is no folder; name the folder that msprobe wrote, and unpack it if need be")
    folders: dict[str, Path] = {}  # by real path
    seen: set[str] = set()
    for folder, subfolders, files in os.walk(os.path.normpath(root), followlinks=True):
        real_path = os.path.realpath(folder)
        if _INDEX_FILE in files or _TENSOR_FOLDER in subfolders:
            folders.setdefault(real_path, Path(folder))
        subfolders[:] = [] if real_path in seen else sorted(set(subfolders) - {_TENSOR_FOLDER, "__MACOSX"})
        seen.add(real_path)
    if not folders:
        raise GoldensError(f"there is no {_INDEX_FILE} in {path} or below it; name the dump_path of msprobe's config")
    common = os.path.commonpath(list(folders.values()))
    ordered = sorted(folders.values(), key=lambda one: re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(one)))
    return [_read_dump(Dump(folder, _as_name(folder.relative_to(common).parts))) for folder in ordered]


def _as_name(parts: tuple[str, ...]) -> str:
    """Return the ``parts`` of a path as a part of a case's name."""
    return "/".join(re.sub(r"[^\w.+-]", "_", part) for part in parts)


def _read_dump(dump: Dump) -> Dump:
    """Fill in ``dump`` from its ``dump.json``, and return it."""
    file = dump.folder / _INDEX_FILE
    try:
        content = file.read_bytes()
    except OSError as error:
        dump.damage = f"cannot read {file} ({error.strerror}); copy the dump again"
        return dump
    text = content.decode(json.detect_encoding(content), "replace")
    try:
        index = json.loads(text)  # unlike msgspec, this accepts Infinity and NaN
        entries = dict(index["data"].items())
    except (ValueError, RecursionError) as error:
        index, entries = {}, _whole_entries(text)
        dump.damage = (
            f"{file} is cut off or damaged ({error}), so only its {len(entries):,} whole calls count; "
            "copy it again for the rest"
        )
    except (AttributeError, KeyError, TypeError):
        dump.damage = f"{file} has no table 'data', so it is not from msprobe; name another folder"
        return dump
    if index.get("framework", "pytorch") != "pytorch":
        dump.damage = f"{file} is a dump of {index['framework']}; goldens reads only those of pytorch"
        return dump
    dump.calls = {name: entry for name, entry in entries.items() if API_NAME.fullmatch(name)}
    dump.other_entries = len(entries) - len(dump.calls)
    return dump


def _whole_entries(text: str) -> dict[str, Json]:
    """Return each entry of an API call that is valid JSON by itself, in the ``text`` of a damaged ``dump.json``."""
    entries, decoder = {}, json.JSONDecoder()
    for match in re.finditer(rf'"({API_NAME.pattern})"\s*:\s*', text):
        with suppress(ValueError, RecursionError):
            entries[match[1]] = decoder.raw_decode(text, match.end())[0]
    return entries
