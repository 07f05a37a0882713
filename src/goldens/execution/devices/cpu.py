"""The host's own processor."""

from goldens.execution.device import Device


class Cpu(Device):
    name = "cpu"


DEVICE = Cpu
