"""Build the values of a case's input tensors, in the same way at recording and at replay.

Each input is a view of a contiguous buffer, its base. The values of a base are generated from a recipe, written inline
in the case, or read from the store. A position is the name of an input, such as "args[0]".
"""

import base64
import json
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from goldens.arrays import dtypes, recipes
from goldens.arrays.content import Array, fast_digest
from goldens.errors import Corrupt, Stale
from goldens.model.case import Call
from goldens.model.golden import InputState
from goldens.model.values import GENERATOR_VERSION, RECIPE_KINDS, TensorSpec, contiguous_strides, decode_number

ReadStored = Callable[[str], Array]  # reads a stored tensor, given its content digest


class Input(NamedTuple):
    """The values of one base before the call, and their digest. A kernel only ever gets a copy."""

    values: Array
    digest: str


class InputCache:
    """Builds inputs, and keeps the most recently used ones for other cases that need the same values.

    This is an LRU cache, limited to ``max_bytes`` and ``max_entries``. A single larger input is still kept.
    """

    def __init__(self, max_bytes: int = 192 << 20, max_entries: int = 256) -> None:
        self._max_bytes, self._max_entries = max_bytes, max_entries
        self._cached: dict[str, Input] = {}
        self._bytes = 0

    def build(self, call: Call, specs: dict[str, TensorSpec], read_stored: ReadStored) -> dict[str, Input]:
        """Return the base of each tensor in ``specs``, by position. Skip those that share another tensor's base."""
        return {
            position: self._get(spec, position, call.seed, read_stored)
            for position, spec in specs.items()
            if "shares" not in spec.source
        }

    def _get(self, spec: TensorSpec, position: str, seed: int, read_stored: ReadStored) -> Input:
        """Return the base for ``spec`` from the cache, or build it after evicting the least recently used entries."""
        key = _stream_key(spec, "" if "stored" in spec.source else position, seed)
        found = self._cached.pop(key, None)
        if found is None:
            while self._cached and (
                self._bytes + spec.base_bytes > self._max_bytes or len(self._cached) >= self._max_entries
            ):
                self._bytes -= self._cached.pop(next(iter(self._cached))).values.nbytes
            values = _build_values(spec, key, read_stored).reshape(spec.base)
            found = Input(values, fast_digest(values))
            self._bytes += values.nbytes
        self._cached[key] = found
        return found


def check_inputs_match_golden(inputs: dict[str, Input], recorded: list[InputState]) -> None:
    """Raise ``Stale`` if the ``inputs`` that were built here differ from those that the golden was recorded with."""
    for state in recorded:
        if inputs[state.position].digest != state.digest:
            raise Stale(f"{state.position} as built here differs from the recorded input; record on this machine")


def given_results(call: Call, read_stored: ReadStored) -> list[Array]:
    """Return the values of the expected results that ``call`` supplies, if its reference is "given"."""
    return [_build_values(result.tensor, "", read_stored).reshape(result.tensor.shape) for result in call.given]


def upstream_gradient(shape: tuple[int, ...], dtype: str, index: int, seed: int) -> Array:
    """Return the gradient that the backward pass receives for the output number ``index``.

    Its values are uniform between -1 and 1, and the same arguments always give the same values.
    """
    key = json.dumps(["upstream", index, shape, dtype, seed])
    return recipes.generate("uniform", [-1.0, 1.0], math.prod(shape), dtype, key).reshape(shape)


def gradient_in_layout(values: Array, layout: str | None) -> tuple[Array, tuple[int, ...]]:
    """Return a new contiguous buffer, and the strides with which to view it, for an incoming gradient of ``values``.

    ``layout`` is the case's ``grad_layout``, or None for a contiguous gradient:

    - "permuted" stores the axes in reverse order, as the backward of a transpose does.
    - "padded" leaves a gap after each row, as the backward of ``cat`` does. A vector has a gap after each element.
    - "expanded" has only the first value and strides of 0, as the backward of ``sum`` does.
    """
    if layout == "permuted":
        return values.T.copy(), contiguous_strides(values.shape[::-1])[::-1]
    if layout == "expanded":
        return values.reshape(-1)[:1].copy(), (0,) * values.ndim
    if layout == "padded" and values.ndim:
        rows = values if values.ndim > 1 else values[:, None]
        base = np.concatenate([rows, rows[::-1]], axis=-1)
        return np.ascontiguousarray(base), contiguous_strides(base.shape)[: values.ndim]
    return values.copy(), contiguous_strides(values.shape)


def _stream_key(spec: TensorSpec, position: str, seed: int) -> str:
    """Return the text that seeds the random values of a base. It is also the base's key in the cache."""
    return json.dumps([spec.source, spec.base, spec.dtype, position, seed], sort_keys=True, separators=(",", ":"))


def _build_values(spec: TensorSpec, key: str, read_stored: ReadStored) -> Array:
    """Return the flat values of the base of ``spec``. If they are generated, ``key`` seeds them.

    Raise ``Corrupt`` if literal data has the wrong size, and ``Stale`` if a recipe needs another generator version.
    """
    source = spec.source
    if "data" in source or "stored" in source:
        content = read_stored(source["stored"]).data if "stored" in source else base64.b64decode(source["data"])
        raw = np.frombuffer(content, np.uint8)
        if raw.size != spec.base_bytes:
            raise Corrupt(f"a literal tensor holds {raw.size} bytes, not the {spec.base_bytes} of its shape and dtype")
        return (raw if raw.flags.writeable else raw.copy()).view(dtypes.to_numpy(spec.dtype))
    if source["generator"] != GENERATOR_VERSION:
        raise Stale(f"an input needs generator version {source['generator']}; upgrade goldens")
    kind = next(kind for kind in RECIPE_KINDS if kind in source)
    parameters = [decode_number(number) for number in source[kind]]
    values = recipes.generate(kind, parameters, math.prod(spec.base), spec.dtype, key)
    # `put` sets single elements to chosen values, such as a NaN.
    for index, number in source.get("put", ()):
        values[index : index + 1] = recipes.literal([decode_number(number)], spec.dtype)
    return values
