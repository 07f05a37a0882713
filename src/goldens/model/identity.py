"""What a result belongs to: the hardware and its settings, and all the code that was loaded."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal

import msgspec

from goldens.errors import first_and_more

# They choose a card, or say where logs and caches go.
_INCIDENTAL = re.compile(r"\w*_VISIBLE_DEVICES|ASCEND_(DEVICE_ID|CACHE_PATH|WORK_PATH|\w*LOG\w*|GLOBAL_EVENT_ENABLE)")
_ABOUT_THE_HOST = ("cpu", "capability")


class Code(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """A Python package, a lone Python file, a shared library, a program or a folder of kernels."""

    kind: Literal["package", "module", "script", "library", "program", "kernels"]
    name: str  # the same on every machine
    path: str
    digest: str
    own: bool = False  # it lies beside the user's kernels, and is not installed


def identifying(environment: Mapping[str, str]) -> dict[str, str]:
    """The part of an environment that can change a result. Another card of the same chip does not."""
    ignored = _ABOUT_THE_HOST if environment.get("device") != "cpu" else ()
    return {key: value for key, value in environment.items() if key not in ignored and not _INCIDENTAL.fullmatch(key)}


def rewritten(loaded: Iterable[Code]) -> list[str]:
    """The files that were seen with two contents."""
    digests: dict[str, str] = {}
    return sorted({code.name for code in loaded if digests.setdefault(code.path, code.digest) != code.digest})


def differing(one: Iterable[Code], other: Iterable[Code]) -> list[str]:
    """What both sides loaded, in different versions. Code that one side never needed did not change its results."""
    left, right = _versions(one), _versions(other)
    # Two files may share a name, and one side may have needed only one of them.
    alike = {key for key in left.keys() & right.keys() if left[key] <= right[key] or right[key] <= left[key]}
    return sorted({name for _, name in (left.keys() & right.keys()) - alike})


def _versions(loaded: Iterable[Code]) -> dict[tuple[str, str], set[str]]:
    versions: dict[tuple[str, str], set[str]] = defaultdict(set)
    for code in loaded:
        versions[code.kind, code.name].add(code.digest)
    return versions


def describe_code(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 4 else f"{', '.join(names[:3])}, {first_and_more(names[3:])}"


def hardware_of(environment: Mapping[str, str]) -> tuple[str, ...]:
    """What a time belongs to. The host counts beside a card too, since it launches the kernels."""
    return tuple(environment.get(key, "") for key in ("device", "chip", "cpu"))
