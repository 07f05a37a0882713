"""The devices that cases can run on.

base.py defines ``Device``, and accelerator.py extends it for real hardware. Each built-in device has a module with the
name that ``--device`` takes, and that module sets ``DEVICE`` to its class. Other packages add devices through the entry
point group ``goldens.devices`` (see docs/devices.md).
"""

import importlib

from goldens.errors import GoldensError, describe_exception
from goldens.execution.devices.base import Device
from goldens.model.device_names import BUILT_IN_DEVICES, added_devices, check_device


def open_device(name: str, card: int = 0) -> Device:
    """Create the built-in or added device called ``name``, on the card with index ``card``.

    Raises:
        GoldensError: If the name is unknown, the device's package does not load, or the card is not available.
    """
    check_device(name)
    if name in BUILT_IN_DEVICES:
        return importlib.import_module(f"{__name__}.{name}").DEVICE(card)
    entry_point = added_devices()[name]
    try:
        device_class = entry_point.load()
    except Exception as error:
        raise GoldensError(
            f"the device {name} does not load from {entry_point.value} "
            f"({describe_exception(error, 400)}); reinstall its package"
        ) from None
    if getattr(device_class, "name", None) != name:
        raise GoldensError(f"{entry_point.value} is no device called {name}; make it a Device with name = '{name}'")
    return device_class(card)


def import_libraries(name: str) -> None:
    """Import the libraries of the device called ``name``, without opening a card. Only the NPU has any to import.

    Raises:
        GoldensError: If they do not load.
    """
    if name == "npu":
        from goldens.execution.devices.npu import import_torch_npu

        import_torch_npu()
