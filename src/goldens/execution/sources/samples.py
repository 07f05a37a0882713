"""Giving ``goldens generate`` the calls that it starts from, taken from PyTorch's OpInfo.

OpInfo is the table of operators in torch's own test suite. Each entry (``info`` here) is one variant of an op, and has
two generators of samples, ``sample_inputs`` and ``reference_inputs``. Some also have ``error_inputs``, calls that every
device must refuse. These functions run in a worker process.
"""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from random import Random
from typing import Any

import torch

from goldens.execution.base import host_memory, operators
from goldens.execution.base.internals import tree_leaves
from goldens.execution.sources import opinfo
from goldens.execution.sources.common.case_writer import refuse_if_uninitialised
from goldens.execution.sources.common.serialize import Serializer
from goldens.execution.sources.signatures import ops_with_schema
from goldens.model.aliases import find_replacement
from goldens.model.rejections import ANY_EXCEPTION
from goldens.model.tasks import Evaluated, MatchedNames
from goldens.store.golden_file import write_input
from goldens.suites.calls import parse_case

# Samples are made in the first of these dtypes that the op supports. int32 comes before int64, the dtype of indices.
_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.int32, torch.int64, torch.uint8, torch.bool)
_MAX_SAMPLES_READ, _MAX_SAMPLES_KEPT = 3000, 400  # samples from each generator of an entry
_MAX_ELEMENTS = 20_000  # in all the tensors of one sample


def matching_names(patterns: list[str]) -> MatchedNames:
    """Return the OpInfo names that each pattern matches, and all the known names, for suggestions after a typo.

    For a pattern that matches none, the ops with a schema that it matches are returned too.
    """
    entries = opinfo.entries()
    found = {pattern: sorted({info.name for info in entries if _matches(pattern, info)}) for pattern in patterns}
    with_schema = {pattern: ops_with_schema(pattern) for pattern in patterns if not found[pattern]}
    return MatchedNames(found, with_schema, sorted({info.name.removeprefix("nn.functional.") for info in entries}))


def _matches(pattern: str, info: Any) -> bool:
    """Return whether ``pattern`` matches the entry's name, or is a ``torch.`` name of the entry's operator."""
    op = operators.name_of(info.op)
    return opinfo.matches(pattern, info) or bool(
        op and pattern.startswith("torch.") and find_replacement(op, [pattern])
    )


def samples_of(name: str) -> Evaluated:
    """Return the samples of the OpInfo op ``name``, in all its variants, as cases with their stored inputs.

    Its error inputs become cases that must raise.
    A sample that cannot be written as a case is skipped. It is not checked here whether a case can be recorded. Raises
    ``Unrecordable`` for an op that returns uninitialized memory.
    """
    refuse_if_uninitialised(name)
    found = Evaluated([], {})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for info in opinfo.entries():
            for sample in _samples(info) if info.name == name else ():
                with suppress(Exception):  # some samples are not a direct operator call, or cannot be serialized
                    _add_case(info, sample, found)
            for sample in _error_samples(info) if info.name == name else ():
                with suppress(Exception):
                    _add_case(info, sample, found, ANY_EXCEPTION)
    return found


def _samples(info: Any) -> Iterator[Any]:
    """Yield the entry's small samples in one dtype. If there are too many, yield a fixed random subset."""
    dtype = next((candidate for candidate in _DTYPES if candidate in info.supported_dtypes("cpu")), None)
    for generator in (info.sample_inputs, info.reference_inputs) if dtype else ():
        torch.manual_seed(0)
        samples: list[Any] = []
        with host_memory.poisoned(), suppress(Exception):  # if the generator fails, keep the earlier samples
            samples.extend(filter(_is_small, islice(generator("cpu", dtype), _MAX_SAMPLES_READ)))
        # Choose at random. Samples come from nested loops, so the first ones share the value of the outer loop.
        kept = Random(0).sample(range(len(samples)), min(len(samples), _MAX_SAMPLES_KEPT))
        yield from (samples[number] for number in sorted(kept))


def _error_samples(info: Any) -> list[Any]:
    """Return the small samples for which the entry's op must raise."""
    torch.manual_seed(0)
    samples: list[Any] = []
    with host_memory.poisoned(), suppress(Exception):  # most entries have no such generator
        samples.extend(filter(_is_small, (error.sample_input for error in info.error_inputs("cpu"))))
    return samples


def _is_small(sample: Any) -> bool:
    tensors = (
        leaf for leaf in tree_leaves([sample.input, sample.args, sample.kwargs]) if isinstance(leaf, torch.Tensor)
    )
    return sum(tensor.numel() for tensor in tensors) <= _MAX_ELEMENTS


def _add_case(info: Any, sample: Any, found: Evaluated, raises: str | None = None) -> None:
    """Add ``sample`` to ``found`` as a case, with its stored inputs. ``raises`` is the class that it must raise."""
    op, args, kwargs = opinfo.plain_call(info, sample)
    serializer = Serializer(literal_strings=True)
    found.cases.append(parse_case("opinfo", info.name, {"op": op, "raises": raises, **serializer.call(args, kwargs)}))
    found.inputs |= {digest: write_input(values) for digest, values in serializer.stored.items()}
