"""Judge a call that raised an exception.

Some cases pass invalid arguments, and must raise. Such a case passes only if the kernel rejects its arguments. A kernel
that is missing or broken also raises, so this module recognises those exceptions by their classes and messages.

The reference is the code that ran on the CPU when the golden was recorded. ``raised`` is what the golden says about its
exception. ``raised.type`` is the name of the class that the case declares, which may be a base class of the real one.
Only a ``NotImplementedError`` that is declared as ``RuntimeError`` has its own name there. ``raised.message`` is the
first line of the reference's message.
"""

import re
from collections.abc import Iterator
from traceback import walk_tb

from goldens.errors import describe_exception
from goldens.model.frames import own_frames
from goldens.model.golden import Raised
from goldens.model.results import Status

# These exceptions mean that code is missing or broken, whatever the arguments were.
_BROKEN_KERNEL_CLASSES = {
    "NotImplementedError",
    "ImportError",
    "OSError",
    "MemoryError",
    "OutOfMemoryError",
    "SyntaxError",
}
# These mean the same, unless the kernel caught one and raised its own error about the arguments.
_PROGRAMMING_ERROR_CLASSES = {
    "NameError",
    "AttributeError",
    "KeyError",
    "ZeroDivisionError",
    "RecursionError",
    "SystemExit",
}
_GENERAL_CLASSES = ("RuntimeError", "Exception", "BaseException")  # too general to show that two errors are alike
# For each problem, a regular expression for the usual messages that report it.
_BROKEN_KERNEL_PATTERNS = {
    "a kernel cannot load": r"shared object|undefined symbol|symbol not found|no module named|no such file|dlopen"
    r"|invalid elf|version `\w+.*' not found|(cannot|can't|could not|couldn't|failed to|unable to|error) ?(load|import)"
    r"|error (building|compiling)|compil\w+ (error|failed)|no kernel image|\.so\b.* not found|not in lib\w+\.so",
    "the op is not implemented": r"not (yet |currently )?implemented|unimplemented",
    "the op is missing": r"could not run '|no such operator|no kernel (found|registered)"
    r"|\b(op|operator|kernel) (\S+ )?(is |was )?(not found|not registered|does not exist|not (currently )?supported on)"
    r"|(cannot|can not|could not|failed to) find .{0,30}\b(op|operator|kernel|binary)\b",
    "the kernel has another signature": r"\(\) (takes|missing) .*(argument|positional)|unexpected keyword argument",
    "the device broke": r"out of memory|failed to allocate|can't allocate|internal assert|illegal (memory|instruction)"
    r"|device-side assert|segmentation fault|ai ?core (error|exception|execution)|timed out",
}


def judge_exception(error: BaseException, raised: Raised | None, any_class: bool) -> tuple[Status, str]:
    """Return the status and the message for a call that raised ``error``.

    Args:
        error: The exception that the kernel raised.
        raised: The exception that the call must raise, or None if it must not raise.
        any_class: Whether to accept any class of exception. This is for a device whose libraries have their own
            classes.

    Returns:
        "error" if the call must not raise, or if the exception shows a missing or broken kernel. Otherwise "pass" if
            ``any_class`` is set or ``error`` is an instance of the class ``raised.type``, and "fail" if not.
    """
    if raised is None:
        return "error", describe_exception(error)
    if problem := _kernel_problem(error, raised):
        return "error", f"{problem}, which is no refusal of the arguments: {describe_exception(error)}"
    if any_class or raised.type in _class_names(error):
        return "pass", ""
    return "fail", f"the call must raise {raised.type} ({raised.message}), but raised {describe_exception(error)}"


def exception_chain(error: BaseException) -> Iterator[BaseException]:
    """Yield ``error``, and then each exception that it wraps or was raised from or during, outermost first."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        seen.append(cause)
        yield cause
        # torch.compile keeps a backend's error in `inner_exception`. This module cannot import that class of torch's.
        cause = getattr(cause, "inner_exception", None) or cause.__cause__ or cause.__context__


def user_frames(error: BaseException) -> tuple[str, ...]:
    """Return the places in the user's code at which ``error`` was raised, innermost first. There may be none.

    They come from the outermost exception of the chain that has any. Dynamo does not run the code that it traces, so
    its exceptions keep the traced stack in ``real_stack``.
    """
    for cause in exception_chain(error):
        stack = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walk_tb(cause.__traceback__)]
        if isinstance(traced := getattr(cause, "real_stack", None), list):
            stack += [(frame.filename, frame.lineno or 0, frame.name) for frame in traced]
        if frames := own_frames(reversed(stack)):
            return frames
    return ()


def _class_names(error: BaseException) -> set[str]:
    """Return the names of the exception's class and of all its base classes."""
    return {base.__name__ for base in type(error).__mro__}


def _kernel_problem(error: BaseException, raised: Raised) -> str:
    """Return a phrase for the problem if ``error`` shows a missing or broken kernel, and "" otherwise.

    Each exception in the chain is checked by its class, and then by its message. A problem is ignored if the case
    expects it: it may exist to check that a dtype is not implemented, for example. So a class is ignored if the
    exception is an instance of ``raised.type``, unless that type is as general as ``RuntimeError``. A message is
    ignored if the reference's message matches the same pattern.
    """
    for cause in exception_chain(error):
        class_names = _class_names(cause)
        is_broken = class_names & _BROKEN_KERNEL_CLASSES or (
            cause is error and class_names & _PROGRAMMING_ERROR_CLASSES
        )
        if is_broken and not (raised.type in class_names and raised.type not in _GENERAL_CLASSES):
            return "the kernel is missing or broken"
        for problem, pattern in _BROKEN_KERNEL_PATTERNS.items():
            if re.search(pattern, str(cause), re.IGNORECASE) and not _reference_matches(raised, pattern):
                return problem
    return ""


def _reference_matches(raised: Raised, pattern: str) -> bool:
    """Return whether the message of the reference's exception matches ``pattern``.

    A ``NotImplementedError`` also counts as the message "not implemented".
    """
    text = "not implemented" if raised.type == "NotImplementedError" else raised.message
    return any(re.search(pattern, message, re.IGNORECASE) for message in (text, raised.message))
