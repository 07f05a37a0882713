"""A fork server that saves the tests the time of imports, which would be half of their total.

`python forking.py goldens ARGS...` acts as the goldens command. But the command, and each process that it starts, is a
fork of a server that has done the imports already. One of those is the command's own fork server for its workers. In
each one's place runs a small proxy. The proxy passes its streams, folder and environment to the fork, and then ends as
the fork does.

There is one server for each list of modules and each set of variables that an import reads. The command's own server
never imports torch. `Workspace.command` gives the real command, for tests of how processes start and end.
"""

import contextlib
import fcntl
import marshal
import os
import select
import signal
import socket
import stat
import sys
import time
import zlib

WORKER = "goldens.workers.main"
READ_ON_IMPORT = (
    *("LD_", "LANG", "LC_", "PYTHON", "GLIBC", "TMPDIR", "OMP_", "ATEN_", "MKL_", "ONEDNN_", "DNNL_", "CUDA_", "CXX"),
    *("TORCH", "TRITON", "FAKE_TRITON_WITHOUT"),
)
READ_AT_EACH_USE = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
# What the servers import. A name that ends in ".*" stands for all the modules under that package.
OPINFO, COMPILER = "torch.testing._internal.common_methods_invocations", "torch._inductor.compile_fx"
COMMAND_MODULES = ["goldens.cli.*", "goldens.api", "goldens.workflows.*", "h5py", "ml_dtypes", "psutil"]
EXECUTION_MODULES = [
    *("goldens.execution.executor", "goldens.execution.record.*", "goldens.execution.budgets.*"),
    *("goldens.compare.*", "ml_dtypes", "torch.fx.experimental.symbolic_shapes"),
]
TORCH_NPU_NEEDS = ["torch.distributed.tensor", "torch.distributed.checkpoint"]
IDLE_SECONDS = 600
MAX_SERVERS = 12  # for each pytest process. One takes up to 450 MB, and the suite asks for at least 60.


def run_command():
    """Run the goldens command in this process, and make it start proxies in place of its child processes."""
    from goldens.cli import main
    from goldens.workers import child_process

    arguments = sys.argv[1:]
    plain = child_process.module_command

    def module_command(module, *rest):
        modules, channel = [module], rest[0] if module == WORKER else ""
        if module == WORKER:
            modules += EXECUTION_MODULES + modules_that_workers_load(arguments)
        elif module.endswith("opinfo"):
            modules.append(OPINFO)
        else:  # capture and adopt load dynamo with their first op
            modules += ["torch._dynamo", "goldens.execution.record.*", "goldens.execution.budgets.*"]
        line = [os.environ["FORKING_FILE"], "proxy", sys.executable, f"{module}:main", ",".join(modules), channel]
        return [sys.executable, "-I", "-S", *line, *rest]

    for name, module in list(sys.modules.items()):
        if name.startswith("goldens.") and getattr(module, "module_command", None) is plain:
            module.module_command = module_command
    return main(arguments)


def modules_that_workers_load(arguments):
    line = " ".join(arguments)
    if arguments[0] == "generate" and "--from" not in line:
        return [OPINFO]
    may_compile = "--mode" not in line or "compiled" in line or "dynamic" in line
    modules = [COMPILER] if arguments[0] in ("replay", "shrink", "doctor") and may_compile else []
    return modules + (TORCH_NPU_NEEDS if "torch_npu-" in sys.prefix else [])


def run_goldens(*arguments):
    os.environ["FORKING_FILE"] = os.path.abspath(__file__)
    return run_proxy(sys.executable, "__main__:run_command", ",".join(COMMAND_MODULES), "", *arguments)


def run_proxy(python, function, modules, channel, *arguments):
    """Have a fork call `function` (MODULE:NAME) with these arguments in sys.argv, and return its exit status.

    `channel` is empty, or it is the first argument and the number of one more file descriptor that the fork needs.
    """
    variables = [item for item in sorted(os.environ.items()) if item[0].startswith(READ_ON_IMPORT)]
    key = repr([python, modules, [item for item in variables if item[0] not in READ_AT_EACH_USE]])
    path = os.path.join(os.environ["FORK_SERVERS"], f"{zlib.crc32(key.encode()):x}")
    descriptors = [0, 1, 2]
    if channel:
        descriptors.append(int(channel))
        os.set_inheritable(int(channel), False)
    request = marshal.dumps([function, arguments, os.getcwd(), dict(os.environ), os.sched_getaffinity(0)])
    while True:
        with connect(path, python, modules) as server:
            try:
                socket.send_fds(server, [request], descriptors)
                if server.recv(16):
                    status = int(server.recv(16) or 1)
                    break
            except ConnectionError:  # the server was just leaving
                continue
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status


def connect(path, python, modules):
    """Connect to the server at that path, which is started if there is none."""
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        if server.connect_ex(path) == 0:
            with contextlib.suppress(FileNotFoundError):
                os.utime(path)
            return server
        if os.path.exists(path):
            os.unlink(path)
        stop_least_used_servers(os.path.dirname(path), keep=MAX_SERVERS - 1)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(path)
            listener.listen()
            listener.set_inheritable(True)
            with open(__file__) as file:  # as text, so that no worker lists this file among its code
                line = [python, "-u", "-c", file.read(), "server", modules, str(listener.fileno())]
            flags = os.O_RDWR | os.O_CREAT
            streams = [(os.POSIX_SPAWN_OPEN, number, f"{path}.log", flags, 0o600) for number in range(3)]
            caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), f"{os.path.dirname(path)}/cache")
            os.posix_spawn(python, line, os.environ | caches, file_actions=streams, setsid=True)
        server.connect(path)
        return server


def stop_least_used_servers(folder, keep):
    """Delete all but the `keep` most recently used sockets. Their servers then leave, but their forks run on."""
    with contextlib.suppress(FileNotFoundError):  # another proxy is doing the same
        sockets = [entry for entry in os.scandir(folder) if stat.S_ISSOCK(entry.stat().st_mode)]
        for entry in sorted(sockets, key=lambda entry: -entry.stat().st_mtime)[keep:]:
            os.unlink(entry)


def run_server(modules, listener):
    import gc

    sys.path[:] = filter(None, sys.path)
    os.chdir("/")
    gc.disable()
    for module in modules.split(","):
        import_modules(module)
    if COMPILER in modules:
        prepare_inductor()
    if WORKER in modules:
        remember_package_digests()
    gc.freeze()
    listener, last_used = socket.socket(fileno=int(listener)), time.monotonic()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while time.monotonic() - last_used < IDLE_SECONDS and os.path.exists(listener.getsockname()):
        if select.select([listener], [], [], 1)[0]:
            with listener.accept()[0] as proxy:
                if not os.fork():
                    listener.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    watch_fork(proxy)
            last_used = time.monotonic()
    os._exit(0)


def import_modules(name):
    import importlib
    import pkgutil

    package = importlib.import_module(name.removesuffix(".*"))
    if name.endswith(".*"):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)


def remember_package_digests():
    """Hash the large installed packages once, and not in every worker. No test edits them."""
    import importlib.util

    from goldens.store import fingerprints

    of_package = fingerprints.of_package
    specs = filter(None, map(importlib.util.find_spec, ("torch", "numpy", "sympy", "scipy", "torch_npu", "triton")))
    folders = [os.path.realpath(os.path.dirname(spec.origin)) for spec in specs]
    digests = {folder: of_package(folder) for folder in folders if "site-packages" in folder}
    fingerprints.of_package = lambda folder: digests.get(folder) or of_package(folder)


def prepare_inductor():
    """Do what inductor does once in each process, before its first kernel. This builds and loads no kernel."""
    from torch._inductor import codecache, cpu_vec_isa
    from torch._inductor.fx_passes import joint_graph

    with contextlib.suppress(Exception):  # a test may have taken the C++ compiler away
        cpu_vec_isa.pick_vec_isa()
        joint_graph.lazy_init()
        codecache.torch_key()
        codecache.CppPythonBindingsCodeCache.load_pybinding_async(["float*"], "")  # finds the precompiled header


def watch_fork(proxy):
    """Fork for a proxy's request. Tell the proxy how the fork ends, or kill the fork if the proxy ends first."""
    request, descriptors, _, _ = socket.recv_fds(proxy, 1 << 20, 4)
    proxy.send(b"started")
    if not (fork := os.fork()):
        proxy.close()
        serve_request(descriptors, *marshal.loads(request))
    for descriptor in descriptors:
        os.close(descriptor)
    try:
        if proxy not in select.select([proxy, os.pidfd_open(fork)], [], [])[0]:
            proxy.send(str(os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])).encode())
        os.killpg(fork, signal.SIGKILL)
    finally:
        os._exit(0)


def serve_request(descriptors, function, arguments, folder, variables, cores):
    """Take the proxy's place, call the function, and exit with its result."""
    import atexit
    import gc
    import threading

    os.setsid()
    os.chdir(folder)
    os.sched_setaffinity(0, cores)
    os.environ.clear()
    os.environ.update(variables)
    for number, descriptor in enumerate(descriptors[:3]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdout = sys.__stdout__ = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
    sys.stderr = sys.__stderr__ = open(2, "w", buffering=1, closefd=False, errors="backslashreplace")  # noqa: SIM115
    sys.argv[1:] = [str(descriptors[3]), *arguments[1:]] if descriptors[3:] else arguments
    gc.enable()
    module, name = function.split(":")
    status = getattr(sys.modules[module], name)() or 0
    # End as Python does, but without freeing every object first.
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(status)


if __name__ == "__main__":
    role, *arguments = sys.argv[1:]
    sys.exit({"goldens": run_goldens, "proxy": run_proxy, "server": run_server}[role](*arguments))
