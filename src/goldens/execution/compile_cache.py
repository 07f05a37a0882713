"""Choose the folder in which a worker keeps what the C++ or Triton compiler builds, for later runs to reuse.

Inductor and Triton find a binary by its source text and flags. They do not notice a rebuilt compiler, an edited header
or a patched build step. So the name of the folder is a digest of all those things, and any change starts a new folder.
Graphs are never kept from one run to the next: see ``redirect_graph_caches``. store/cache_folders.py makes the folders.
"""

import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import torch

from goldens.execution.base import cpp_builds
from goldens.execution.devices.base import host_environment
from goldens.store import cache_folders, fingerprints

# The variables that C++ compilers, linkers and Triton's back ends read.
_TOOLCHAIN_VARIABLES = re.compile(
    r"CC|CXX|C(|PP|XX)FLAGS|LDFLAGS|(C|C_INCLUDE_|CPLUS_INCLUDE_|LIBRARY_|COMPILER_)PATH|LD_PRELOAD"
    r"|(GCC|CCC|CCACHE|LLVM|MLIR|BISHENG\w*|PTXAS|ENABLE|DISABLE)_\w+"
)
_KERNEL_COMPILERS = ("bishengir-compile", "bishengir-opt", "bishengir-hivm-compile", "hivmc", "bisheng", "ccec", "npuc")

_toolchain_folder = ""  # for what is the same for every kernel, such as precompiled headers


def use_folder(root: str, identity: object) -> None:
    """Send the compilers' output to the folder in ``root`` for this machine's toolchain and for ``identity``.

    ``identity`` is everything else that may change the output, as JSON data: the device, and all the loaded code.
    """
    _send_output_to(cache_folders.claim(root, _digest([_toolchain(), identity])))


def use_scratch(scratch: str) -> None:
    """Send the compilers' output to the run's folder ``scratch``, so that none of it is kept."""
    _send_output_to(os.path.join(scratch, "inductor"))


def _send_output_to(folder: str) -> None:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=os.path.join(folder, "triton"))


def set_up(root: str) -> None:
    """Prepare this process to use the cache in ``root``. Call this once, before any user code runs.

    Until ``use_folder`` is called again, output goes to a folder that depends only on the toolchain. That is the place
    for inductor's tests of the CPU, which take seconds and are the same for every kernel.
    """
    global _toolchain_folder
    use_folder(root, None)
    _toolchain_folder = os.environ["TORCHINDUCTOR_CACHE_DIR"]


def protect_cpp_builds() -> None:
    """Make inductor's C++ builds safe to keep in the cache. Call this after ``set_up``. Further calls do nothing."""
    cpp_builds.keep_in(_toolchain_folder)


@functools.cache
def _toolchain() -> str:
    """Return a digest of the CPU, the packages, torch's headers, Triton, and the compilers with their variables."""
    packages = sorted(f"{package.name}=={package.version}" for package in importlib.metadata.distributions())
    triton = importlib.util.find_spec("triton")
    folders = [os.path.join(os.path.dirname(torch.__file__), "include")]
    folders += triton.submodule_search_locations or [] if triton else []
    search_path = os.pathsep.join([os.environ.get("PATH", ""), os.environ.get("TRITON_NPU_COMPILER_PATH", "")])
    cpp_compiler = os.environ.get("CXX", "g++")
    names = [cpp_compiler, os.environ.get("CC", "gcc"), "clang++", "as", "ld", *_KERNEL_COMPILERS]
    # g++ is only a driver. The compiler itself is cc1plus, and either may be a script that runs another program.
    names.append(_output_of(cpp_compiler, "-print-prog-name=cc1plus").strip())
    programs = [fingerprints.of_file(shutil.which(name, path=search_path) or "") for name in names]
    variables = {name: value for name, value in os.environ.items() if _TOOLCHAIN_VARIABLES.fullmatch(name)}
    files = [*map(fingerprints.of_folder, folders), *programs]
    # Kernels are built with -march=native, and virtual machines give one name to different CPUs.
    features = re.findall(r"^(?:flags|Features|CPU part)\s*:.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return _digest(
        [host_environment(), sorted(set(features)), packages, files, variables, _output_of(cpp_compiler, "--version")]
    )


def _output_of(*command: str) -> str:
    """Return what ``command`` prints, or "" if it cannot be started."""
    with suppress(OSError):
        return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    return ""


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:24]
