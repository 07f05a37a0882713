"""A file as its difference from an earlier version: a zstandard frame whose dictionary is that version."""

import zstandard

from goldens import limits
from goldens.errors import Corrupt

_LEVEL = 3


def _dictionary(old: bytes) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(old, dict_type=zstandard.DICT_TYPE_RAWCONTENT)


def make_patch(old: bytes, new: bytes) -> bytes:
    # The window and the table of matches must reach over all of the old version.
    reach = min(max((len(old) + len(new)).bit_length(), zstandard.WINDOWLOG_MIN), zstandard.WINDOWLOG_MAX)
    settings = zstandard.ZstdCompressionParameters.from_level(
        _LEVEL, window_log=reach, hash_log=reach - 2, strategy=zstandard.STRATEGY_LAZY
    )
    return zstandard.ZstdCompressor(dict_data=_dictionary(old), compression_params=settings).compress(new)


def apply_patch(old: bytes, patch: bytes, label: str) -> bytes:
    try:
        limits.DECOMPRESSED_BYTES.check(zstandard.frame_content_size(patch), f"the size of {label}")
        return zstandard.ZstdDecompressor(_dictionary(old)).decompress(patch)
    except zstandard.ZstdError as error:
        raise Corrupt(f"{label} is damaged ({error}); make the update anew with `goldens pack`") from None
