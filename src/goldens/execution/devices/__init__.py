"""The devices that a case can run on. A new one is a subclass of Device, and a line here."""

import importlib

from goldens.errors import check_keys
from goldens.execution.devices.base import Device

_CLASSES = {"cpu": "base.Device", "cuda": "cuda.Cuda", "npu": "npu.Npu"}

__all__ = ["Device", "open_device"]


def open_device(name: str, card: int = 0) -> Device:
    check_keys([name], _CLASSES, "device")
    module, _, kind = _CLASSES[name].partition(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), kind)(card)
