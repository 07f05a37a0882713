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
    """A Python package, a lone Python file, a shared library, a program, a folder of kernels or a data file.

    Two kinds have no digest. A "member" is a loaded file of the user's own package, whose digest covers it. An "output"
    is a data file that the user's code went on to write, such as a tuning cache, and which is therefore not compared.
    """

    kind: Literal["package", "module", "script", "library", "program", "kernels", "data", "member", "output"]
    name: str  # the same on every machine
    path: str
    digest: str
    own: bool = False  # it lies beside the user's kernels, and is not installed


def identifying(environment: Mapping[str, str]) -> dict[str, str]:
    """The part of an environment that can change a result. Another card of the same chip does not."""
    ignored = _ABOUT_THE_HOST if environment.get("device") != "cpu" else ()
    return {key: value for key, value in environment.items() if key not in ignored and not _INCIDENTAL.fullmatch(key)}


def comparable(loaded: Iterable[Code]) -> list[Code]:
    """Return the files whose digests say which version was used."""
    listed = list(loaded)
    outputs = {code.path for code in listed if code.kind == "output"}
    return [code for code in listed if code.kind != "member" and code.path not in outputs]


def rewritten(loaded: Iterable[Code]) -> list[str]:
    """The files that were seen with two contents."""
    digests: dict[str, str] = {}
    return sorted(
        {code.name for code in comparable(loaded) if digests.setdefault(code.path, code.digest) != code.digest}
    )


def differing(one: Iterable[Code], other: Iterable[Code]) -> list[str]:
    """What both sides loaded, in different versions. Code that one side never needed did not change its results."""
    left, right = _versions(one), _versions(other)
    # Two files may share a name, and one side may have needed only one of them.
    alike = {key for key in left.keys() & right.keys() if left[key] <= right[key] or right[key] <= left[key]}
    return sorted({name for _, name in (left.keys() & right.keys()) - alike})


def _versions(loaded: Iterable[Code]) -> dict[tuple[str, str], set[str]]:
    versions: dict[tuple[str, str], set[str]] = defaultdict(set)
    for code in comparable(loaded):
        versions[code.kind, code.name].add(code.digest)
    return versions


def describe_code(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 4 else f"{', '.join(names[:3])}, {first_and_more(names[3:])}"


def hardware_of(environment: Mapping[str, str]) -> tuple[str, ...]:
    """What a time belongs to. The host counts beside a card too, since it launches the kernels, by a queue or not."""
    return tuple(environment.get(key, "") for key in ("device", "chip", "cpu", "stand_in", "TASK_QUEUE_ENABLE"))


def platform_of(environment: Mapping[str, str], backend: str) -> tuple[str, ...]:
    """Say whose kernels ran: the device's, the chip's and the compiler's. A pass on one platform fixes no other.

    For the CPU, its vector instructions stand for the chip. `backend` is empty for eager results.
    """
    device = environment.get("device", "")
    chip = environment.get("capability" if device == "cpu" else "chip", "")
    return tuple(filter(None, (device, chip, "(a stand-in)" * ("stand_in" in environment), backend)))
