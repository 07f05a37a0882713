"""Which devices there are, without importing any: our own files, and other packages' entry points."""

import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING

from goldens.errors import GoldensError, suggest

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "goldens.devices"


def built_in_devices() -> list[str]:
    return [module.name for module in pkgutil.iter_modules([str(Path(__file__).parents[1] / "execution" / "devices")])]


def added_devices() -> "dict[str, EntryPoint]":
    from importlib.metadata import entry_points  # slow, and most runs never need it

    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def check_device(name: str) -> None:
    if name not in built_in_devices() and name not in added_devices():
        hint = suggest(name, [*built_in_devices(), *added_devices()])
        raise GoldensError(f"unknown device '{name}'; install the package that adds it, or {hint}")
