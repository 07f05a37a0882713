"""Judging what a call returned apart from its values: how many results, their dtypes, shapes and aliases."""

from collections.abc import Iterator, Mapping

import numpy as np

from goldens.arrays import dtypes
from goldens.arrays.content import Array, fast_digest
from goldens.compare.rules.formats import FORMATS, widen
from goldens.model.golden import Expectation, GoldenMeta, Returned
from goldens.model.results import Failure

_DIGEST_DIGITS = 12
_JUDGED = "judged"  # in a digest's place, so that an excuse does not go on to cover values that cannot be judged


def fit(
    meta: GoldenMeta, returned: list[Returned], given: Mapping[str, Array], before: Mapping[str, Array]
) -> tuple[list[Failure], dict[str, Array]]:
    """Return what is wrong with the structure, and the arrays in the dtypes and shapes that the golden has.

    An array that cannot be made to fit is left out. Its failure has a digest of it, so that an excuse for that failure
    holds only for those very values. `before` has the inputs as the call found them.
    """
    arrays = dict(given)
    if len(meta.returned) == len(returned) == 1:  # a lone value may come in any container
        if returned[0].name in arrays:
            arrays[meta.returned[0].name] = arrays.pop(returned[0].name)
    elif [it.name for it in meta.returned] != [it.name for it in returned]:
        wanted, found = (", ".join(it.name for it in leaves) or "nothing" for leaves in (meta.returned, returned))
        digest = _digest(*(arrays[it.name] for it in returned if it.name in arrays))
        failure = Failure("output", f"expected {wanted}; found {found}", digest=digest)
        return [failure], {name: it for name, it in arrays.items() if name in before and _has_outline(meta, name, it)}
    written = {it.name: before[it.name] for it in meta.tensors if it.name in before}
    failures = [it for pair in zip(meta.returned, returned) for it in _check_leaf(*pair, arrays, written)]
    for tensor in meta.tensors:
        if tensor.name in arrays:
            failures += _check_outline(tensor, arrays)
    return failures, arrays


def _has_outline(meta: GoldenMeta, name: str, array: Array) -> bool:
    outline = name, dtypes.name_of(array.dtype), array.shape
    return any((it.name, it.dtype, it.shape) == outline for it in meta.tensors)


def _check_leaf(
    wanted: Returned, got: Returned, arrays: dict[str, Array], written: Mapping[str, Array]
) -> Iterator[Failure]:
    """`written` has the inputs that the call should write, as it found them."""
    name = wanted.name
    if wanted.kind != got.kind:
        digest = _digest(arrays.pop(name)) if name in arrays else ""
        yield Failure(name, f"expected {wanted.kind}, found {got.kind}", digest=digest)
        return
    if wanted.alias != got.alias:
        found = f"shares memory with {got.alias}" if got.alias else "has memory of its own"
        wish = f"share memory with {wanted.alias}" if wanted.alias else "have memory of its own"
        failure = Failure(name, f"{found}, but should {wish}", digest=_JUDGED)
    elif wanted.same_as and wanted.same_as != got.same_as:
        failure = Failure(name, f"should be {wanted.same_as} itself, but is another view of its memory", digest=_JUDGED)
    else:
        return
    # The golden has no values for a result that should be an input. It has those of that input, if it is written.
    if (position := wanted.same_as) and _digest(arrays[name]) != _digest(arrays[position]):
        is_left_unwritten = position in written and _digest(arrays[position]) == _digest(written[position])
        if is_left_unwritten and arrays[name].shape == arrays[position].shape:
            arrays[position] = arrays[name]
        else:
            failure.digest = _digest(arrays[name])
    yield failure


def _check_outline(tensor: Expectation, arrays: dict[str, Array]) -> Iterator[Failure]:
    found = arrays[tensor.name]
    dtype = dtypes.name_of(found.dtype)
    if (dtype, found.shape) == (tensor.dtype, tensor.shape):
        return
    if dtype != tensor.dtype:
        failure = Failure(tensor.name, f"expected dtype {tensor.dtype}, found {dtype}", digest=_JUDGED)
    else:
        failure = Failure(tensor.name, f"expected shape {tensor.shape}, found {found.shape}", digest=_JUDGED)
    if found.size == np.prod(tensor.shape) and _can_be_judged_as(dtype, tensor.dtype):
        values = widen(found) if dtype in FORMATS else found
        with np.errstate(all="ignore"):
            arrays[tensor.name] = values.reshape(tensor.shape).astype(dtypes.to_numpy(tensor.dtype))
    else:
        failure.digest = _digest(arrays.pop(tensor.name))
    yield failure


def _can_be_judged_as(found: str, wanted: str) -> bool:
    """A coarser dtype could never meet the budget of the wanted one, and a cast to another kind could hide a fault."""
    if found == wanted:
        return True
    if found in FORMATS and wanted in FORMATS:
        is_coarser = FORMATS[found].eps > FORMATS[wanted].eps
        return not is_coarser and ("complex" in found) == ("complex" in wanted)
    return found not in FORMATS and wanted == "int64"


def _digest(*arrays: Array) -> str:
    digests = "".join(map(fast_digest, arrays)).encode()
    return fast_digest(np.frombuffer(digests, np.uint8))[:_DIGEST_DIGITS]
