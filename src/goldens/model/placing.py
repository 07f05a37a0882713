"""Where a call's arguments belong on an accelerator, which a case that was written on a CPU need not say."""

from goldens.model.ops import is_composed, short_name
from goldens.model.values import Json

_TARGET = {"device": "target"}
# PyTorch reads these on the host, and refuses them on any other device.
_ON_HOST = {
    "tensor_split": ("args[1]", "tensor_indices_or_sections"),
    "_pack_padded_sequence": ("args[1]", "lengths"),
    "_pad_packed_sequence": ("args[1]", "batch_sizes"),
}


def host_positions(op: str) -> tuple[str, ...]:
    return () if is_composed(op) else _ON_HOST.get(short_name(op), ())


def on_target(op: str, args: list[Json], kwargs: dict[str, Json]) -> tuple[list[Json], dict[str, Json]]:
    """An operator's "cpu" stands for the device that runs it, since a result on the host is never a pass."""
    if is_composed(op):
        return args, kwargs
    if short_name(op) == "to":
        args = [_TARGET if it == "cpu" else it for it in args]
    return args, kwargs | {"device": _TARGET} if kwargs.get("device") == "cpu" else kwargs
