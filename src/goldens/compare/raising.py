"""The verdict on an exception. Only a refusal of the arguments passes a case that must raise."""

import re
from collections.abc import Iterator

from goldens.errors import describe
from goldens.model.golden import Raised
from goldens.model.results import Status

# These say that code is missing or broken, whatever the arguments were.
_BROKEN_KINDS = {"NotImplementedError", "ImportError", "OSError", "MemoryError", "OutOfMemoryError", "SyntaxError"}
# So do these, unless the kernel caught one and turned it into a refusal of its own.
_SLIPS = {"NameError", "AttributeError", "KeyError", "ZeroDivisionError", "RecursionError", "SystemExit"}
_GENERAL_KINDS = ("RuntimeError", "Exception", "BaseException")
_BROKEN_WORDS = {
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
    """`any_class` is for a device whose libraries have exceptions of their own."""
    if raised is None:
        return "error", describe(error)
    if trouble := _trouble(error, raised):
        return "error", f"{trouble}, which is no refusal of the arguments: {describe(error)}"
    if any_class or raised.type in _kinds(error):
        return "pass", ""
    return "fail", f"the call must raise {raised.type} ({raised.message}), but raised {describe(error)}"


def causes(error: BaseException) -> Iterator[BaseException]:
    """The exception, and each that it wraps or was raised from."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in seen:
        seen.append(link)
        yield link
        link = getattr(link, "inner_exception", None) or link.__cause__ or link.__context__


def _kinds(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _trouble(error: BaseException, raised: Raised) -> str:
    """What the reference raises too is no trouble: the call may be there to show that a dtype is not implemented."""
    for link in causes(error):
        kinds = _kinds(link)
        is_broken = kinds & _BROKEN_KINDS or (link is error and kinds & _SLIPS)
        if is_broken and not (raised.type in kinds and raised.type not in _GENERAL_KINDS):
            return "the kernel is missing or broken"
        for trouble, words in _BROKEN_WORDS.items():
            if re.search(words, str(link), re.IGNORECASE) and not _is_like(raised, words):
                return trouble
    return ""


def _is_like(raised: Raised, words: str) -> bool:
    text = "not implemented" if raised.type == "NotImplementedError" else raised.message
    return any(re.search(words, it, re.IGNORECASE) for it in (text, raised.message))
