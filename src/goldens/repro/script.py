"""Builds the Python source of repro.py, the script in a repro folder. workflows/repro.py calls this module.

The script creates ``repro``, a ``harness.Repro`` (see execution/replay/standalone/harness.py). It then defines ``op``,
the callable under test, and has ``repro`` make the call and judge the result.
"""

from collections.abc import Mapping, Sequence

from goldens.model.call_text import arguments_text, program_lines
from goldens.model.case import CaseData
from goldens.model.program import INPUTS_KEYWORD, Program

# These ops are properties of a tensor, so they cannot be called directly.
_PROPERTIES = tuple(f"torch.Tensor.{name}" for name in ("T", "mT", "H", "mH", "real", "imag"))
# The first lines of a program's function. Some compiler bugs depend on the order of a graph's inputs.
FIX_INPUT_ORDER = (
    "    for argument in (*args, *kwargs.values()):",
    "        torch.is_tensor(argument)  # a graph's inputs are in the order of first use; "
    "this gives the replay's order",
)
_HEAD = '''\
"""Makes one call and checks it against a result recorded on a CPU.

Usage: python repro.py [DEVICE]. Exits 0 if the call is right, 1 if not, and 2 if it could not check.
"""

import sys

import harness
import torch

repro = harness.Repro(sys.argv[1] if sys.argv[1:] else {device!r}, mode={mode!r}, backend={backend!r})
DEVICE = repro.device
'''


def operator_text(op: str) -> str:
    """Return a Python expression for the callable of the operator ``op``, such as "torch.sum".

    A tensor property becomes a lambda. torch_npu is taken from ``sys.modules``, because the script does not import it.
    """
    if op in _PROPERTIES:
        return f"lambda tensor: tensor.{op.rpartition('.')[2]}"
    return "sys.modules['torch_npu']" + op.removeprefix("torch_npu") if op.startswith("torch_npu.") else op


def operator_lines(op: str) -> list[str]:
    """Return the script's lines that define ``op`` as the operator with this name."""
    return [_require([op]), f"op = {operator_text(op)}"]


def function_lines(name: str) -> list[str]:
    """Return the script's lines that define ``op`` as the function ``name`` of the repro's user_code.py."""
    return [f"op = repro.user_function({name!r})"]


def program_op_lines(program: Program, kernels: Mapping[str, str]) -> list[str]:
    """Return the script's lines that define ``op`` as a function that makes the calls of ``program``.

    ``kernels`` maps some of the program's ops to the names of the user's functions that replace them.
    """
    kernel_variables = {op: f"kernel{number}" for number, op in enumerate(kernels)}
    plugin_ops = dict.fromkeys(statement.op for statement in program.statements if INPUTS_KEYWORD in statement.kwargs)
    plugin_variables = {op: f"plugin_op{number}" for number, op in enumerate(plugin_ops)}

    def operator(op: str) -> str:
        """Return the expression for ``op``, or for the user's function that replaces it."""
        if op in kernel_variables:
            return f"{kernel_variables[op]}.function"
        return f"({operator_text(op)})" if op in _PROPERTIES else operator_text(op)

    heading, *body = program_lines(program, "program", lambda op: plugin_variables.get(op) or operator(op))
    return [
        _require([op for op in program.ops() if op not in kernels]),
        *(f"{kernel_variables[op]} = repro.user_function({function!r})" for op, function in kernels.items()),
        *(f"{name} = repro.sparing_meant_writes({op!r}, {operator(op)})" for op, name in plugin_variables.items()),
        *("", "", heading, *FIX_INPUT_ORDER, *body, "", ""),
        f"op = repro.with_kernels(program, [{', '.join(kernel_variables.values())}])",
    ]


def _require(ops: list[str]) -> str:
    """Return a line that makes the script stop unless each of ``ops`` is a tensor operator.

    The names come from a data file, and the script's next lines run them as Python. So they must be checked first.
    """
    return f"repro.require_operators({ops!r})"


def script_text(
    device: str, mode: str, backend: str, extensions: Sequence[str], op_lines: list[str], calls: dict[str, CaseData]
) -> str:
    """Return the whole text of repro.py.

    Args:
        device: The device to use if the script is given none.
        mode: "eager", "compiled" or "dynamic".
        backend: The backend of ``torch.compile``, or "" in eager mode.
        extensions: The modules to import before the call.
        op_lines: The lines that define ``op``.
        calls: The cases to call, in order, by the name of their data file. Only the verdict on the last one counts. The
            earlier calls prepare the compiled function in dynamic mode.
    """
    lines = [_HEAD.format(device=device, mode=mode, backend=backend)]
    lines += [f"repro.load_extension({name!r})" for name in extensions]
    lines += op_lines
    *earlier, last = (f"{file!r}, op, lambda op, t: op({_arguments(case)})" for file, case in calls.items())
    lines += [f"repro.warm_up({call})" for call in earlier]
    return "\n".join([*lines, f"sys.exit(repro.check({last}))", ""])


def _arguments(case: CaseData) -> str:
    """Return the arguments of the call as Python source. Each tensor is ``t[POSITION]``, which the harness supplies."""
    return arguments_text(case.call, lambda position: f"t[{position!r}]")
