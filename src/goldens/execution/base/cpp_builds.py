"""Change how inductor builds C++ files, so that a later run can safely reuse them."""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock


@functools.cache
def keep_in(folder: str) -> None:
    """Make each built file appear only when it is complete, and keep in ``folder`` what depends only on the toolchain.

    A compiler that is killed leaves half a file, which inductor would load in every later run. So each file is built
    under another name, and then renamed. ``folder`` gets the precompiled headers, and the results of the tests for
    vector instructions. Inductor's own folder for headers is in /tmp: it has no limit, and any user could have made it.
    A second call does nothing.
    """
    from torch._inductor import codecache, cpp_builder, cpu_vec_isa

    builder, instruction_set = cpp_builder.CppBuilder, cpu_vec_isa.VecISA
    mock.patch.object(builder, "build", _renaming_when_done(builder.build)).start()
    mock.patch.object(instruction_set, "check_build", _remembering_passes(instruction_set.check_build, folder)).start()
    headers = os.path.join(folder, "precompiled_headers")
    vars(codecache).update(_HEADER_DIR=headers, _HEADER_LOCK_DIR=os.path.join(headers, "locks"))


def _remembering_passes(check_build: Callable[[Any, str], bool], folder: str) -> Callable[[Any, str], bool]:
    """Return a version of ``VecISA.check_build`` that leaves a file in ``folder`` for each test that has passed.

    Inductor repeats these tests in every process, and each starts another Python.
    """

    def check_once(instruction_set: Any, code: str) -> bool:
        from torch._inductor import config

        test = repr([config.cpp.cxx, instruction_set.build_arch_flags(), code])
        passed = Path(folder, f"{hashlib.sha256(test.encode()).hexdigest()[:24]}.passed")
        if not passed.exists() and check_build(instruction_set, code):
            passed.touch()
        return passed.exists()

    return check_once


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
