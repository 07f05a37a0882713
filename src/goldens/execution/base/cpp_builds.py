"""Change how inductor builds C++ files, so that they are safe to keep from one run to the next."""

import functools
import os
from collections.abc import Callable
from typing import Any
from unittest import mock


@functools.cache
def protect(headers_folder: str) -> None:
    """Make each built file appear only when it is complete, and keep precompiled headers in ``headers_folder``.

    A compiler that is killed leaves half a file, which inductor would load in every later run. So each file is built
    under another name, and then renamed. Inductor's own folder for headers is in /tmp: it has no limit, and any user
    could have made it. A second call does nothing.
    """
    from torch._inductor import codecache, cpp_builder

    cpp_builder.CppBuilder.build = _renaming_when_done(cpp_builder.CppBuilder.build)  # type: ignore[assignment, method-assign]
    vars(codecache).update(_HEADER_DIR=headers_folder, _HEADER_LOCK_DIR=os.path.join(headers_folder, "locks"))


def _renaming_when_done(build: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return a version of ``CppBuilder.build`` whose output file appears only when it is complete."""

    def build_and_rename(builder: Any) -> Any:
        target = builder.get_target_file_path()
        unfinished = f"{target}.{os.getpid()}.part"
        command = builder.get_command_line().replace(f"-o {target}", f"-o {unfinished}")
        with mock.patch.object(builder, "get_command_line", lambda: command):
            result = build(builder)
        if unfinished in command:
            os.replace(unfinished, target)
        return result

    return build_and_rename
