"""Find the frames of the user's own code in a Python stack, to say where a kernel raised or crashed.

A frame is stored as text, such as "~/kernels/tiles.py:43 in launch". All code is the user's, apart from goldens, torch
and its compilers, NumPy, the standard library and generated files. Only paths are used to decide that, so the log of a
crash on another machine can be read in the same way.
"""

import re
from collections.abc import Iterable
from itertools import islice

from goldens.model.redaction import redact
from goldens.model.results import Result

_MAX_FRAMES = 4
_NOT_THE_USERS = re.compile(
    r"""^<                                                                    # code with no file
    | /(goldens|judge)/(execution|workers|compare|model)/
    | /(site|dist)-packages/(torch|torch_npu|torchair|triton|numpy|sympy|ray)/
    | /torch(_npu)?/(_\w+(\.py$|/)|(nn|autograd|utils|fx|npu|cuda|amp)/|(functional|library|overrides)\.py$)
    | /lib(64)?/python\d[\d.]*t?/(?!(site|dist)-packages/)                    # the standard library
    | /[a-z2-7]{2}/c[a-z2-7]{51}\.py$                                         # written by inductor
    """,
    re.VERBOSE,
)
# How faulthandler prints the stack of each thread. With --timeout there is no such stack.
_CRASH_STACK = re.compile(r"^(Current thread|Thread|Stack) .*most recent call first\):\n((?:  File .*\n?)+)", re.M)
_CRASH_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}) in (.*)')


def own_frames(stack: Iterable[tuple[str, int, str]]) -> tuple[str, ...]:
    """Return the first few of the user's frames in ``stack``, as text. Each item is a path, a line and a function."""
    frames = (f"{path}:{line} in {function}" for path, line, function in stack if not _NOT_THE_USERS.search(path))
    return tuple(redact(frame).encode(errors="backslashreplace").decode() for frame in islice(frames, _MAX_FRAMES))


def frames_of(result: Result) -> tuple[str, ...]:
    """Return where the user's code raised or crashed in ``result``, innermost first. A crash's log has its stack."""
    if (result.excused or result.status) != "crash" or not (stacks := _CRASH_STACK.findall(result.log)):
        return result.frames
    # If a native library's own thread crashed, no thread is current. The main thread, which called it, is printed last.
    stack = next((text for heading, text in reversed(stacks) if heading != "Thread"), stacks[-1][1])
    return own_frames((path, int(line), function) for path, line, function in _CRASH_FRAME.findall(stack))


def describe_frames(result: Result) -> list[str]:
    """Return a line for each of ``frames_of(result)``, such as "at ~/kernels/tiles.py:43 in launch"."""
    return [f"{'called from' if depth else 'at'} {frame}" for depth, frame in enumerate(frames_of(result))]


def with_short_stacks(log: str) -> str:
    """Return a crash's ``log`` with only the innermost frames of each stack, and the innermost in the user's code."""

    def shorten(stack: re.Match[str]) -> str:
        heading, *frames = stack[0].splitlines(keepends=True)
        own = islice((line for line in frames[_MAX_FRAMES:] if not is_other_frame(line)), _MAX_FRAMES)
        return "".join([heading, *frames[:_MAX_FRAMES], *own])

    return _CRASH_STACK.sub(shorten, log)


def is_other_frame(line: str) -> bool:
    """Return whether ``line`` of a crash's log is a frame that is not in the user's code."""
    return bool((frame := _CRASH_FRAME.match(line)) and _NOT_THE_USERS.search(frame[1]))


def short_place(frame: str) -> str:
    """Return only the file's name and the line of ``frame``, as in "tiles.py:43"."""
    return frame.rpartition(" in ")[0].rpartition("/")[2]
