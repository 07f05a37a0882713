"""Place an input that has ``far_stride``, so that a kernel must compute offsets beyond 32 bits.

Such an input is small. It is stored and recorded as an ordinary view with a gap after each *row*, which is its part at
one index of its outermost axis. A replay cuts its *base*, the buffer behind the view, into those rows, and puts them
``far_stride`` elements apart in a *far buffer*. The memory between the rows is never written or read by goldens.
"""

import math
import mmap
from collections.abc import Iterator

import msgspec
import torch

from goldens.errors import GoldensError
from goldens.execution.devices.base import Device
from goldens.model.values import TensorSpec

_MAP_NORESERVE = 0x4000  # from Linux's mman.h; Python has a name for it only from 3.13


class DoesNotFit(GoldensError):
    """Raised if the device has too little free memory for a far buffer."""


def far_spec(spec: TensorSpec) -> TensorSpec:
    """Return ``spec`` with the strides that it has in its far buffer."""
    strides = list(spec.strides)
    strides[spec.outermost_axis] = spec.far_stride
    return msgspec.structs.replace(spec, strides=tuple(strides))


def _pieces(spec: TensorSpec) -> Iterator[tuple[slice, slice]]:
    """Yield where each row and the gap after it are in the flat base, and where they are in the far buffer.

    The first piece also has the elements before the view, and the last has those after it.
    """
    rows, stride = spec.shape[spec.outermost_axis], spec.strides[spec.outermost_axis]
    bounds = [0, *(spec.offset + row * stride for row in range(1, rows)), math.prod(spec.base)]
    for row, (start, stop) in enumerate(zip(bounds, bounds[1:])):
        shift = row * (spec.far_stride - stride)
        yield slice(start, stop), slice(start + shift, stop + shift)


def upload(base: torch.Tensor, spec: TensorSpec, device: Device) -> torch.Tensor:
    """Return a new far buffer on ``device`` that holds the rows of the CPU tensor ``base``.

    On the CPU, only the pages with the rows use memory. An accelerator must have room for the whole buffer, or else
    ``DoesNotFit`` is raised. Each row is copied as plain bytes, because the device's strided copy may be under test.
    """
    pieces = list(_pieces(spec))
    size = pieces[-1][1].stop * base.element_size()
    try:
        if spec.host or device.handle.type == "cpu":
            memory = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_SHARED | _MAP_NORESERVE), dtype=torch.uint8)
        else:
            memory = device.allocate_far_buffer(size)
    except (OSError, torch.OutOfMemoryError):
        raise DoesNotFit(
            f"its far_stride needs {size / 2**30:.1f} GiB of free memory on {device.name}; lower -j"
        ) from None
    buffer = memory.view(base.dtype)
    for near, far in pieces:
        buffer[far].view(torch.uint8).copy_(base.reshape(-1)[near].view(torch.uint8))
    return buffer


def download(buffer: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    """Return the base of ``spec`` as a CPU tensor, from the rows that the far ``buffer`` holds now."""
    rows = [buffer[far].view(torch.uint8).cpu() for _, far in _pieces(spec)]
    return torch.cat(rows).view(buffer.dtype).view(spec.base)
