"""Finds out from Python's call stack what a script is doing while no module is being called.

``model(x)`` goes through ``Module.__call__``, which capture patches. But ``model.forward(x)`` and
``model.generate(x)`` do not, and patching every method of every module would break TorchScript and ``inspect``.
"""

import inspect
from types import FrameType
from typing import NamedTuple

from torch.nn import Module
from torch.optim import Optimizer

from goldens.execution.sources.capture.paths import is_wrapper
from goldens.model.coverage import Phase


class Caller(NamedTuple):
    """The code on whose behalf a call is made."""

    phase: Phase
    owner: Module | Optimizer | None = None  # the object whose method is running, if any
    method: FrameType | None = None  # for a module, that method's frame on Python's call stack


SCRIPT = Caller("other")  # code that belongs to no module and no optimizer


def find_caller() -> Caller:
    """Return the outermost method of a module that is running in this thread, or else the optimizer, or ``SCRIPT``.

    An optimizer inside a module's method takes precedence over that method. A module's ``__init__``, and a method
    that every module has, such as ``to`` or ``load_state_dict``, only sets the model up. It gives the phase "other".
    """
    methods = []
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_argcount and frame.f_code.co_varnames[0] == "self":
            methods.append(frame)
    caller = SCRIPT
    for frame in reversed(methods):
        owner, name = frame.f_locals.get("self"), frame.f_code.co_name
        if issubclass(type(owner), Optimizer):
            caller = Caller("optimizer", owner)
        elif issubclass(type(owner), Module) and not caller.method and not is_wrapper(owner):
            if name == "__call__" or name.endswith("_call_impl") or not hasattr(type(owner), name):
                continue  # it is on the way to a method, as a decorator's wrapper is
            if name != "forward" and name in vars(Module):
                return Caller("other", owner)
            caller = Caller("forward", owner, frame)
    return caller
