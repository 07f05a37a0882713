"""The base class for devices with their own memory, such as CUDA GPUs and Ascend NPUs.

It implements what they have in common: several cards, asynchronous streams and a caching allocator. To *poison* memory
is to fill it with a known byte, so that a kernel that writes nothing cannot pass on an earlier, correct result.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from goldens.compare.explain import POISON_BYTE
from goldens.errors import GoldensError
from goldens.execution.base import profiler
from goldens.execution.devices.base import Device

_PATTERN_BYTES = 32 << 20  # the size of the host buffer from which poison is copied
_RELEASE_ABOVE_BYTES = 64 << 20  # a larger cache of free blocks is given back to the driver
_SMALL_POOL_BYTES = 1 << 20  # the allocator never serves a larger request from a small segment


class Accelerator(Device):
    """A device that is driven through a module ``torch.<name>`` with the same interface as ``torch.cuda``.

    Subclass this for real hardware. Set ``name``, and import your torch extension before you call ``__init__``. The
    module must have ``is_available``, ``device_count``, ``set_device`` and ``synchronize``. If it has
    ``memory_snapshot``, it also needs ``empty_cache``. If it has ``initial_seed``, it also needs ``manual_seed``.

    Attributes:
        api: The module ``torch.<name>``.
        padding_bytes: The number of bytes that the device's allocator adds to each request.
    """

    has_own_exceptions = True
    padding_bytes = 0
    _far_buffer_bytes = 0  # the size of the latest far buffer, for as long as the allocator's cache may hold it

    def __init__(self, card: int) -> None:
        """Make the card with index ``card`` the current one. Raise ``GoldensError`` if it is not visible."""
        self.api: Any = getattr(torch, self.name)
        count = self.api.device_count() if self.api.is_available() else 0
        if card >= count:
            visible = f"only {count} {self.name} card(s) are visible" if count else f"no {self.name} card is visible"
            raise GoldensError(
                f"{self.name}:{card} is not available: {visible}; "
                "check the driver and the visible-devices variable, or replay on the CPU with --device cpu"
            )
        self.api.set_device(card)
        self.handle = torch.device(self.name, card)
        self._pattern = torch.full((_PATTERN_BYTES,), POISON_BYTE, dtype=torch.uint8)

    def synchronize(self) -> None:
        self.api.synchronize()

    def random_seed(self) -> int | None:
        return self.api.initial_seed() if hasattr(self.api, "initial_seed") else None

    def set_random_seed(self, seed: int) -> None:
        self.api.manual_seed(seed)

    def watched(self) -> AbstractContextManager[profiler.Activity]:
        """Watch for ops that do their work on the host. Override this to collect the names of kernels too."""
        return profiler.watched(self.name)

    def allocate_far_buffer(self, size: int) -> torch.Tensor:
        self._far_buffer_bytes = size if size > _RELEASE_ABOVE_BYTES else 0
        return self._allocate(size)

    def poison_free_memory(self, output_bytes: Sequence[int]) -> None:
        """Poison the allocator's free blocks, and a block for each size in ``output_bytes``.

        A large cache is released first, so that later calls have less memory to poison. A far buffer is released
        without poison, since filling its gigabytes would take far longer than its case.
        """
        # Overwrite earlier results before the release, because the driver may return that memory at any time.
        if sum(self._free_block_sizes()) > _RELEASE_ABOVE_BYTES:
            self._poison([], below=self._far_buffer_bytes or math.inf)
            self.api.empty_cache()
            self._far_buffer_bytes = 0
        self._poison(output_bytes)

    def _poison(self, output_bytes: Sequence[int], below: float = math.inf) -> None:
        """Allocate a block for each output and then every other free block, fill them, and free them again.

        Only blocks of fewer than ``below`` bytes are filled. They are filled by copying from the host, because the
        device's fill kernel is itself under test.
        """
        blocks = [self._allocate(size) for size in output_bytes if size]
        blocks += [self._allocate(size - self.padding_bytes) for size in sorted(self._free_block_sizes(), reverse=True)]
        for tensor in blocks:
            for start in range(0, len(tensor) if len(tensor) < below else 0, _PATTERN_BYTES):
                part = tensor[start : start + _PATTERN_BYTES]
                part.copy_(self._pattern[: len(part)])
        self.synchronize()

    def _allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.handle)

    def _free_block_sizes(self) -> list[int]:
        """Return the sizes in bytes of the allocations that would use up all the free blocks cached for this card."""
        try:
            segments = self.api.memory_snapshot()
        # This allocator does not list its blocks; the outputs are still poisoned.
        except (AttributeError, RuntimeError):
            return []
        sizes = []
        for segment in segments:
            for block in segment["blocks"] if segment["device"] == self.handle.index else ():
                if block["state"] == "inactive":
                    largest = _SMALL_POOL_BYTES if segment["segment_type"] == "small" else block["size"]
                    sizes += [min(largest, block["size"] - start) for start in range(0, block["size"], largest)]
        return sizes
