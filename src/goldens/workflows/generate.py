"""`goldens generate`: writes a suite of edge cases, made by varying valid calls of each op.

An *origin* is one op with its valid calls, which come from PyTorch's OpInfo samples or from the store's own cases.
mutation/generate/ varies those calls, and asks CPU workers which variations are valid. This module runs that for each
origin, and writes the suite.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import msgspec

from goldens.arrays import dtypes
from goldens.engine.collecting import new_suite_path, write_suite
from goldens.engine.options import check_jobs, check_timeout
from goldens.engine.progress import Progress
from goldens.errors import GoldensError, check_keys
from goldens.model.tasks import Setup
from goldens.mutation.generate import origins, plans
from goldens.mutation.generate.covered import CoverageSummary, summarize_coverage
from goldens.mutation.generate.generator import GenerationResult, Generator
from goldens.mutation.generate.origins import Origin
from goldens.mutation.programs.suite import ProgramSuite, write_programs
from goldens.mutation.suite_text import case_as_toml, suite_text
from goldens.mutation.validator import Validator
from goldens.store.store import Store
from goldens.store.writer import Writer
from goldens.workers import capacity
from goldens.workers.clients import WorkerClient, WorkerClients

_MAX_ELEMENTS = plans.ORDINARY.max_elements  # in one tensor
_SCALAR_KERNELS = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_CBWR": "COMPATIBLE"}
_WORKER_BYTES = 6 << 30  # the memory limit of a worker
_CASE_BYTES = 1 << 30  # the memory that one case is assumed to need, for the default number of workers


@dataclass
class GeneratedSuite:
    """The outcome of `generate`: the suite's file, its number of cases, and what the cases of each op cover."""

    file: Path
    cases: int = 0
    covered: list[CoverageSummary] = field(default_factory=list)


def generate(
    store: Store,
    suite: str,
    force: bool,
    ops: list[str],
    selects: list[str],
    dtype_names: list[str],
    without: list[str],
    limit: int,
    seed: int,
    imports: Sequence[str],
    timeout: float,
    jobs: int | None,
    progress: Progress,
) -> GeneratedSuite:
    """Generate cases, and write them as the new ``suite`` of ``store``. If there are none, no suite is written.

    Args:
        store: The store to write into.
        suite: The name of the suite.
        force: Allow an existing suite to be replaced.
        ops: Patterns for the ops. An empty list takes every op.
        selects: Suites or cases of the store to start from. An empty list starts from OpInfo.
        dtype_names: The dtypes to use; an item may hold several, with commas. An empty list takes all that an op has.
        without: The kinds of case to leave out, from ``plans.KINDS``; an item may hold several, with commas.
        limit: The most cases for each op.
        seed: The random seed. Each op gets its own generator, seeded from this and the op's name.
        imports: Modules that each worker imports first.
        timeout: The time limit for trying one variation, in seconds.
        jobs: The number of workers, or None for the default.
        progress: Receives progress updates.

    Raises:
        GoldensError: An argument is invalid, or ``suite`` is one of the suites that the cases start from.
    """
    if limit < 1:
        raise GoldensError("--limit must be at least 1")
    without = [kind.strip() for kinds in without for kind in kinds.split(",")]
    check_keys(without, plans.KINDS, "kind of case for --without")
    with _prepared(store, dtype_names, imports, timeout, jobs) as (wanted_dtypes, writer, clients, plain_clients):
        if selects:
            op_origins = origins.find_in_store(store, selects, ops)
        else:
            new_suite_path(store, suite, force)  # reject a bad name now, because OpInfo takes seconds to load
            (op_origins,) = clients.map(lambda client, patterns: origins.find_in_opinfo(client, store, patterns), [ops])
        if any(suite in origin.suites for origin in op_origins):
            raise GoldensError(f"it starts from the suite {suite}, which would be lost; name another with --suite")
        code = origins.code_of(op_origins)  # the Python source of the functions that the calls use, if they use any
        generated = GeneratedSuite(new_suite_path(store, suite, force, "py" if code else "toml"))

        def generate_for(client: WorkerClient, origin: Origin) -> GenerationResult:
            """Generate the cases of one origin, with the worker ``client`` to try them."""
            validator = Validator(client, code, _MAX_ELEMENTS, plain_clients.client_of_this_thread())
            generator = Generator(validator, origin, wanted_dtypes, without, Random(f"{seed} {origin.name}"))
            return generator.generate(partial(origin.load_calls, client), limit)

        tables: dict[str, str] = {}  # each case's TOML text by case hash, so that a repeated call is written once
        progress.begin("generating", len(op_origins))
        for origin, output in zip(op_origins, clients.map(generate_for, op_origins)):
            for number, case in enumerate(output.cases):
                name = f"{origin.name}.{number:03}"
                tables.setdefault(case.serialized.case.hash, case_as_toml(case.serialized, name, case.tags))
                writer.add_inputs(case.serialized.files)
            generated.covered.append(summarize_coverage(origin.name, output))
            progress.advance()
        generated.cases = len(tables)
        if tables:
            text = suite_text(f"Generated with seed {seed}", tables.values(), code)
            write_suite(writer, generated.file, text)
    return generated


def generate_programs(
    store: Store, dtype_names: list[str], imports: Sequence[str], timeout: float, jobs: int | None, **options: Any
) -> ProgramSuite:
    """Generate a suite of programs. ``write_programs`` describes ``options``, and ``generate`` the other arguments."""
    with _prepared(store, dtype_names, imports, timeout, jobs) as (wanted_dtypes, writer, clients, plain_clients):
        return write_programs(writer, clients, plain_clients, dtypes=wanted_dtypes, **options)


@contextmanager
def _prepared(
    store: Store, dtype_names: list[str], imports: Sequence[str], timeout: float, jobs: int | None
) -> Iterator[tuple[list[str], Writer, WorkerClients, WorkerClients]]:
    """Check these arguments of ``generate``, and yield the dtypes, a writer, the workers and the plain workers.

    The plain workers run ATen's scalar kernels. Each thread of the other workers starts one when it first needs it.
    """
    check_jobs(jobs)
    wanted_dtypes = list(dict.fromkeys(dtypes.canonical(name) for names in dtype_names for name in names.split(",")))
    setup = Setup(imports=tuple(imports), variables=_reproducible_kernel_variables(), memory_bytes=_WORKER_BYTES)
    with (
        Writer(store) as writer,
        WorkerClients(setup, check_timeout(timeout), jobs or capacity.default_jobs(setup, 1, _CASE_BYTES)) as clients,
        WorkerClients(msgspec.structs.replace(setup, variables=_SCALAR_KERNELS), timeout, 1) as plain_clients,
    ):
        yield wanted_dtypes, writer, clients, plain_clients


def _reproducible_kernel_variables() -> dict[str, str]:
    """Return environment variables that make a worker choose the same CPU kernels on different machines.

    The last bit of a result can decide whether a variation is uninformative (its golden would pass a wrong result).
    That decision must not depend on the machine.
    """
    has_avx2 = "avx2" in Path("/proc/cpuinfo").read_text().split()
    return {
        "ATEN_CPU_CAPABILITY": "avx2" if has_avx2 else "default",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_CBWR": "COMPATIBLE",
    }
