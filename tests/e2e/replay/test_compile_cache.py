"""A later run reuses what the C++ compiler built, but only for the same kernel and the same software."""

import pytest

pytestmark = pytest.mark.slow

CASE = "small/sum[rows=4]"
# A C++ compiler that logs the kernels that it builds. If the file "stop" exists, it leaves half a file and fails.
COMPILER = """\
    #!/bin/sh
    output=$(echo "$@" | sed -n 's/.* -o \\([^ ]*\\.so[^ ]*\\).*/\\1/p')
    if [ -n "$output" ]; then
        echo "$output" >> {folder}/built
        if [ -e {folder}/stop ]; then echo half > "$output"; exit 1; fi
    fi
    exec g++ "$@"
"""


def use_own_compiler_and_the_default_cache(workspace):
    compiler = workspace.write("compiler", COMPILER.format(folder=workspace.path))
    compiler.chmod(0o755)
    workspace.env = {"CXX": str(compiler), "GOLDENS_COMPILE_CACHE": "", "XDG_CACHE_HOME": str(workspace.path / "home")}
    return compiler


def test_a_second_run_builds_nothing_and_never_loads_half_a_file(small):
    use_own_compiler_and_the_default_cache(small)

    def builds(case, code=0):
        log = small.write("built", "")
        small.replay(case, mode="compiled", code=code, timeout=600)  # with an option, this is the real command
        return len(log.read_text().splitlines())

    assert builds(CASE) > 0 and builds(CASE) == 0
    stop = small.write("stop", "")
    assert builds("small/sum[rows=40]", code=1) > 0
    stop.unlink()
    assert builds("small/sum[rows=40]") == 1


def test_other_software_gets_another_folder(small):
    compiler = use_own_compiler_and_the_default_cache(small)
    seen = set()

    def makes_new_folders(*flags, **env):
        small.replay(CASE, "--backend=eager", *flags, mode="compiled", env=env)
        before = len(seen)
        seen.update((small.path / "home/goldens").iterdir())
        return len(seen) > before

    assert makes_new_folders() and not makes_new_folders()
    assert makes_new_folders(small.impl("torch.sum", "kernel = torch.sum"))
    assert makes_new_folders(CPATH="/opt/headers")
    small.write("extra/triton_ascend-3.2.dist-info/METADATA", "Name: triton-ascend\nVersion: 3.2\n")
    assert makes_new_folders(PYTHONPATH="extra")
    compiler.write_text(compiler.read_text() + "# the same version, built again\n")
    assert not makes_new_folders("--compile-cache=off") and not (small.path / "off").exists()
    assert makes_new_folders()
    assert not makes_new_folders(GOLDENS_COMPILE_CACHE_MB="1")


def test_a_run_trims_the_cache_including_its_own_folders(small):
    use_own_compiler_and_the_default_cache(small)

    def replay(**env):
        # The real command. Behind a proxy, the workers' server would still hold its folder when the cache is trimmed.
        small.replay(CASE, "--backend=eager", mode="compiled", env=env, timeout=600)

    replay()
    folders = (small.path / "home/goldens").iterdir()
    large = [small.write(f"{folder}/kernel.so", b"1" * (2 << 20)) for folder in folders]
    replay()
    assert large and all(file.exists() for file in large)
    replay(GOLDENS_COMPILE_CACHE_MB="1")
    assert not any(file.exists() for file in large)


def test_a_kernel_that_was_edited_never_runs_its_old_code(small):
    kernel = """
        LIBRARY = torch.library.Library("mine", "DEF")
        LIBRARY.define("total(Tensor x, int dim) -> Tensor")
        LIBRARY.impl("total", lambda x, dim: x.sum(dim) * {}, "CompositeImplicitAutograd")
        def kernel(x, dim):
            return torch.ops.mine.total(x, dim)
    """
    for factor, code in ((1, 0), (3, 1)):
        small.replay(CASE, small.impl("torch.sum", kernel.format(factor)), mode="compiled", code=code)
