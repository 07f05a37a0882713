"""What a case asks of an Ascend device. None of it enters the case hash."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from goldens.errors import GoldensError, check_keys, suggest

FORMATS = {
    **{"NCHW": 0, "NHWC": 1, "ND": 2, "NC1HWC0": 3, "FRACTAL_Z": 4, "NC1HWC0_C04": 12, "HWCN": 16, "NDHWC": 27},
    **{"FRACTAL_NZ": 29, "NCDHW": 30, "NDC1HWC0": 32, "FRACTAL_Z_3D": 33, "NC": 35, "NCL": 47},
}
BASE_FORMATS = ("NCHW", "NHWC", "ND", "NCDHW")


class NpuOptions(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    format: str | None = None
    jit_compile: bool | None = None
    hf32: bool | None = None
    soc: tuple[str, ...] = ()
    formats: tuple[tuple[str, str | None], ...] = ()  # by position: a tensor's own, in place of `format`

    def for_tensor(self, position: str) -> "NpuOptions":
        return NpuOptions(dict(self.formats).get(position, self.format), self.jit_compile, self.hf32, self.soc)

    def all_formats(self) -> list[str]:
        return sorted(filter(None, {self.format, *dict(self.formats).values()}))


def parse_options(table: object) -> NpuOptions:
    if not isinstance(table, Mapping):
        raise GoldensError("npu must be a table such as { format = 'ND' }")
    check_keys(table, ("format", "jit_compile", "hf32", "soc"), "npu key")
    fields: dict[str, Any] = dict(table)
    if "format" in fields:
        fields["format"] = parse_format(fields["format"])
    if isinstance(fields.get("soc"), str):
        fields["soc"] = [fields["soc"]]
    try:
        return msgspec.convert(fields, NpuOptions)
    except msgspec.ValidationError as error:
        raise GoldensError(f"npu: {error}") from None


def format_name(number: int) -> str:
    return next((name for name, known in FORMATS.items() if known == number), str(number))


def parse_format(spelling: object) -> str | None:
    text = str(spelling).strip().upper().removeprefix("ACL_FORMAT_")
    if text in ("-1", "UNDEFINED"):
        return None
    name = format_name(int(text)) if text.isdecimal() else {"NZ": "FRACTAL_NZ", "5HD": "NC1HWC0"}.get(text, text)
    if name not in FORMATS:
        raise GoldensError(f"unknown NPU format '{spelling}'; {suggest(text, FORMATS)}")
    return name


def chip_matches(chip: str, wanted: Iterable[str]) -> bool:
    """Match a chip's family as torch_npu's SupportedDevices does, or its full name."""
    length = 12 if chip.startswith("Ascend910_") else 9 if chip.startswith("Ascend950") else 10
    return any(name in (chip[:length], chip) for name in wanted)


def is_chip_name(name: str) -> bool:
    """Tell whether a name is spelt as an Ascend chip or family is, so that `chip_matches` could ever match it."""
    return re.fullmatch(r"Ascend(950[\w-]*|\d{3}([A-Z]|_\d\d)[\w-]*)", name) is not None
