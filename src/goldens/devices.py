"""What a package needs to add a device of its own. Importing this imports torch."""

from goldens.execution.accelerator import Accelerator
from goldens.execution.device import Device, attribute_switch
from goldens.execution.tracing.activity import watched

__all__ = ["Accelerator", "Device", "attribute_switch", "watched"]
