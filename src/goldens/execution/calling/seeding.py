"""Seed the generators for the calls of a random case. Recording and replay use the same seeds, from the case's hash.

So a verdict on a random kernel is repeatable. The first calls get one seed, and the others the next seed.
"""

import random

import numpy as np
import torch

from goldens.execution.devices.base import Device


def seed_of(case_hash: str) -> int:
    """Return the first seed for the case with this hash. It and the next number fit in 31 bits."""
    return int(case_hash[:7], 16) + 1


def seed_generators(seed: int, device: Device) -> None:
    """Seed every generator that a correct kernel may use: torch's, the device's, NumPy's and Python's."""
    if device.handle.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)
    if device.random_seed() is not None:
        device.set_random_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
