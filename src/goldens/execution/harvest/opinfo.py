"""The process that reads PyTorch's OpInfo samples. Nothing else imports torch.testing._internal."""

import sys
import warnings
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
from torch.utils._pytree import tree_leaves

from goldens.arrays.content import fast_digest, raw_bytes
from goldens.errors import GoldensError, Unrecordable, describe, suggest
from goldens.execution import host_memory, operators
from goldens.execution.harvest.basket import Basket, left_out, refuse_by_name
from goldens.execution.recorder import check_recordable
from goldens.execution.spelling import Speller
from goldens.execution.tensors import to_array
from goldens.model.harvesting import Note, OpInfoOrder, Step
from goldens.model.inputs import InputCache
from goldens.model.policy import wildcard
from goldens.suites.calls import parse_case


def main() -> None:
    order = msgspec.json.decode(sys.argv[1], type=OpInfoOrder)
    basket = Basket(order.folder)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    host_memory.keep_freed_memory()
    try:
        chosen = _choose(order.ops)
    except GoldensError as error:
        return basket.add(Note(str(error), is_error=True))
    for info in chosen[order.part :: order.parts]:
        basket.add(Step(_label(info), len(chosen)))
        for dtype in order.dtypes:
            if getattr(torch, dtype) in info.supported_dtypes("cpu"):
                _harvest(info, dtype, order, basket)


def _choose(patterns: list[str]) -> list[Any]:
    try:
        from torch.testing._internal.common_methods_invocations import op_db
    except ImportError as error:
        raise GoldensError(
            f"OpInfo does not load ({describe(error)}); install goldens with its extra, `[opinfo]`"
        ) from None

    def matches(pattern: str, info: Any) -> bool:
        names = (_label(info), info.name, info.name.removeprefix("nn.functional."))
        return any(map(wildcard(pattern.removeprefix("torch.").removeprefix("Tensor.")).fullmatch, names))

    for pattern in patterns:
        if not any(matches(pattern, info) for info in op_db):
            raise GoldensError(f"OpInfo has no op '{pattern}'; {suggest(pattern, map(_label, op_db))}")
    return [info for info in op_db if not patterns or any(matches(pattern, info) for pattern in patterns)]


def _label(info: Any) -> str:
    return info.name + f".{info.variant_test_name}" * bool(info.variant_test_name)


def _harvest(info: Any, dtype: str, order: OpInfoOrder, basket: Basket) -> None:
    grad = order.grad and info.supports_autograd and getattr(torch, dtype) in info.supported_backward_dtypes("cpu")
    kept = 0
    for index, sample in enumerate(_samples(info, dtype, grad, basket)):
        if kept == order.limit:
            return
        name = f"{_label(info)}[dtype={dtype},sample={index:03}]"
        try:
            _add_sample(info, sample, name, order, basket)
            kept += 1
        except Exception as error:
            basket.add(left_out(_label(info), name, error))


def _samples(info: Any, dtype: str, grad: bool, basket: Basket) -> Iterator[Any]:
    torch.manual_seed(0)
    try:
        with host_memory.poisoned():  # a few samples are built on torch.empty
            samples = list(info.sample_inputs("cpu", getattr(torch, dtype), requires_grad=grad))
    except Exception as error:
        return basket.add(left_out(_label(info), f"{_label(info)}[dtype={dtype}]", error))
    yield from samples


def _operator_name(info: Any) -> str:
    """An OpInfo's own callable is often a wrapper, so the operator is found by name."""
    names = [
        operators.name_of(info.op),
        f"torch.{info.name}",
        f"torch.Tensor.{info.name}",
        f"torch.ops.aten.{info.name}",
        info.name,
    ]
    for name in filter(None, names):
        try:
            operators.resolve(name)
            return name
        except operators.UnknownOperator:
            continue
    raise operators.UnknownOperator("torch has no tensor operator of that name")


def _add_sample(info: Any, sample: Any, name: str, order: OpInfoOrder, basket: Basket) -> None:
    op = _operator_name(info)
    refuse_by_name(op)
    args = [sample.input, *sample.args]
    speller = Speller(literal_strings=True)
    fields = {"name": name, "op": op, **speller.call(args, sample.kwargs), "tags": ["opinfo"]}
    stored = {digest: values.copy() for digest, values in speller.stored.items()}
    wanted = _own_result(info, args, sample.kwargs)
    grads = [position for position, tensor in speller.tensors.items() if tensor.requires_grad]
    for fields["grad"] in [grads, []] if grads else [[]]:
        try:
            case = parse_case(order.suite, name, fields)
            call = case.call
            inputs = InputCache().build(call, call.tensors(), lambda digest: raw_bytes(stored[digest]))
            found = check_recordable(operators.resolve(op), call, inputs)
            break
        except Unrecordable as error:
            if not fields["grad"] or error.kind == "random":
                raise
    outputs = [
        found.arrays[leaf.name] for leaf in found.returned if leaf.kind == "tensor" and leaf.name.startswith("output")
    ]
    if [fast_digest(it) for it in outputs] != wanted:
        raise Unrecordable("not a plain call", f"OpInfo wraps {op}, which by itself gives another result")
    basket.add_case(case, fields, stored)


def _own_result(info: Any, args: list[Any], kwargs: dict[str, Any]) -> list[str]:
    with torch.no_grad():
        return [
            fast_digest(to_array(it)) for it in tree_leaves(info.op(*args, **kwargs)) if isinstance(it, torch.Tensor)
        ]
