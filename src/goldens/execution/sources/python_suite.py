"""Running a Python suite, and converting its ``CASES`` list to plain data.

A worker process does this for ``goldens record``, which saves the result as the suite's evaluated file.
"""

from collections.abc import Iterable
from typing import Any

from goldens.errors import GoldensError
from goldens.execution.base import host_memory, operators
from goldens.execution.calling import user_code
from goldens.execution.sources.common.serialize import Serializer
from goldens.model.case import Call, CaseData, make_case
from goldens.model.ops import UNUSABLE_OP, is_function
from goldens.model.tasks import Evaluated, EvaluateTask
from goldens.store.golden_file import write_input
from goldens.suites.authoring import Case
from goldens.suites.calls import check_case_name, parse_case


def evaluate(task: EvaluateTask) -> Evaluated:
    """Run the suite's file, and return its cases with the HDF5 files of their stored inputs.

    Raises ``GoldensError`` if ``CASES`` is missing, empty or holds anything but ``Case`` objects, or if a name is
    repeated or not valid. A case with any other error does not stop the rest. It is returned with the op
    ``UNUSABLE_OP``, and with the error message as its only argument.
    """
    with host_memory.poisoned():  # fills new memory, so that torch.empty gives the same values in each run
        namespace = vars(user_code.load_source(task.source))
        defined = namespace.get("CASES")
        cases = list(defined) if isinstance(defined, Iterable) else []
    if not cases or not all(isinstance(case, Case) for case in cases):
        raise GoldensError(f"{task.source.path} must define CASES, a list of goldens.Case that is not empty")
    evaluated = Evaluated([], {})
    seen_names = set()
    for case in cases:
        if str(case.name) in seen_names:
            raise GoldensError(f"{task.source.path}: case {case.name}: an earlier case has the same name; rename one")
        seen_names.add(check_case_name(case.name))
        try:
            evaluated.cases.append(_as_data(task.suite, case, namespace, evaluated.inputs))
        except GoldensError as error:
            tags = (
                tuple(tag for tag in case.tags if isinstance(tag, str)) if isinstance(case.tags, (list, tuple)) else ()
            )
            evaluated.cases.append(
                make_case(f"{task.suite}/{case.name}", Call(UNUSABLE_OP, [str(error)], {}, "native"), tags)
            )
    return evaluated


def _as_data(suite: str, case: Case, namespace: dict[str, Any], inputs: dict[str, bytes]) -> CaseData:
    """Convert one ``Case`` to data, and add the files of its large tensors to ``inputs``, by digest.

    ``namespace`` holds the module-level names of the suite's file.
    """
    if not isinstance(case.args, (list, tuple)) or not isinstance(case.kwargs, (dict, type(None))):
        raise GoldensError("args must be a list, and kwargs a dict")
    op = (
        case.op if isinstance(case.op, str) else operators.name_of(case.op) or _function_name(suite, case.op, namespace)
    )
    serializer = Serializer(literal_strings=is_function(op))
    fields = {"op": op, **serializer.call(case.args, case.kwargs or {})}
    fields |= {
        "grad": case.grad,
        "grad_layout": case.grad_layout,
        "seed": case.seed,
        "tags": case.tags,
        "npu": case.npu or {},
    }
    for key, value in {"reference": case.reference, "compare": case.compare, "batch": case.batch}.items():
        if value is not None:
            fields[key] = _function_name(suite, value, namespace) if callable(value) else value
    fields |= {key: value for key, value in {"takes": case.takes, "dims": case.dims}.items() if value is not None}
    if case.raises is not None:
        fields["raises"] = getattr(case.raises, "__name__", case.raises)
    data = parse_case(suite, case.name, fields, function_names=True)
    inputs |= {digest: write_input(values) for digest, values in serializer.stored.items() if digest not in inputs}
    return data


def _function_name(suite: str, function: object, namespace: dict[str, Any]) -> str:
    """Return ``suite:name`` for a function in the suite's ``namespace``, or raise ``GoldensError`` if it is not there.

    If several names refer to the function, its ``__name__`` is preferred.
    """
    own_name = getattr(function, "__name__", "")
    bound_names = [name for name, value in namespace.items() if value is function and callable(value)]
    if not bound_names:
        raise GoldensError(
            f"{own_name or function!r} is not a module-level name of this file; define it with def at the top level"
        )
    return f"{suite}:{own_name if own_name in bound_names else bound_names[0]}"
