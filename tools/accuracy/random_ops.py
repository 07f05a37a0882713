"""Count the false alarms and the missed faults of the ``random`` rule.

For each op of tools/kernels/random_kernels.py, torch's own kernel and one that draws from NumPy's generator are judged
under each seed. The seeds take the op's dtypes in turn. Each wrong kernel must fail under each of a few seeds.

Run it as `python -m tools.accuracy.random_ops`. It exits 1 if a right kernel does not pass or a wrong one does not
fail.
"""

import argparse
import sys

import torch

from goldens.compare.draws.judging import judge_draws
from goldens.compare.rules import ComparisonOptions
from goldens.execution.base.tensors import to_array
from goldens.execution.calling import calls, seeding, user_code
from goldens.execution.devices.cpu import Cpu
from goldens.execution.record.recorder import Recorder
from goldens.execution.replay.attempt import Attempt
from goldens.execution.replay.case_runner import CaseRunner
from goldens.model.inputs import InputCache, upstream_gradient
from goldens.model.tasks import Blob, RecordTask
from goldens.model.traits import new_result
from goldens.store.golden_file import GoldenFile
from goldens.suites.calls import parse_case
from tools.kernels.random_kernels import OPS, WRONG
from tools.support import exit_status, print_table

CPU = Cpu(0)


class RecordedCase:
    """One case and its golden, on which kernels can be judged under any seed."""

    def __init__(self, op, arguments, grad):
        self.case = parse_case("s", "c", {"op": op, "args": arguments, "grad": grad})
        recorded, self.call = Recorder().record(RecordTask(self.case, {}, None)), self.case.call
        self.golden = GoldenFile(Blob("golden", data=recorded.file), self.case.hash, recorded.outputs_digest)
        self.inputs = InputCache().build(self.call, self.call.tensors(), None)
        self.records = [self.golden.expected(tensor) for tensor in self.golden.meta.tensors]

    def replay(self, kernel, seed):
        """Return the result of a whole eager replay of ``kernel``."""
        self.golden.meta.hash = f"{2 * seed:07x}"  # replay takes its seeds from the hash
        result, runner = new_result(self.case, "eager", "error"), CaseRunner(CPU, "", "", bool, bool)
        fields = self.call, self.call.tensors(), self.case.npu, self.golden, self.inputs, ComparisonOptions(), result
        runner.check(calls.OpUnderTest(kernel, is_user_code=True), Attempt(*fields))
        return result

    def judge_draws(self, kernel, seed):
        """Return the verdict on the draws of ``kernel``. This leaves out the checks that do not depend on the seed."""
        args, _ = calls.build_arguments(self.call, calls.place(self.call.tensors(), self.inputs, CPU))
        if self.call.grad:
            output = self.golden.meta.tensors[0]
            incoming = upstream_gradient(output.shape, output.dtype, 0, self.call.seed).astype("float64")
            incoming = torch.from_numpy(incoming).to(args[0].requires_grad_().dtype)
        seeding.seed_generators(seed, CPU)
        results = []
        for _ in range(self.records[0].calls):
            tensors = [kernel(*args)]
            tensors += torch.autograd.grad(tensors, args[0], [incoming]) if self.call.grad else ()
            results.append({record.name: to_array(tensor).copy() for record, tensor in zip(self.records, tensors)})
        return judge_draws(self.records, results)


def count_alarms(op, seeds):
    """Yield, for torch's kernel and for NumPy's, the number of false alarms and the highest score."""
    cases = [RecordedCase(op.name, op.arguments(dtype), op.grad) for dtype in op.dtypes]
    for kernel in (user_code.load_operator(op.name).function, op.numpy_kernel):
        results = [case.replay(kernel, 0) for case in cases]
        problems, highest = [result.message for result in results if result.status != "pass"], 0.0
        for seed in range(seeds):
            verdict = cases[seed % len(cases)].judge_draws(kernel, seed)
            problems += [f"seed {seed}: {failure.message}" for failure in verdict.failures[:1]]
            highest = max(highest, *verdict.scores.values())
        for problem in problems[:3]:
            print(f"  false alarm in {op.name}: {problem}")
        print(f"{op.name}: {len(problems)} alarms", file=sys.stderr)
        yield from (len(problems), f"{highest:.2f}")


def count_catches(wrong, seeds):
    """Return under how many of the ``seeds`` the ``wrong`` kernel fails, and the first failure's message."""
    op = OPS.get(wrong.op)
    arguments = wrong.arguments or op.arguments(op.dtypes[0])
    case = RecordedCase(op.name if op else wrong.op, arguments, bool(op and op.grad))
    results = [case.replay(wrong.kernel, seed) for seed in range(seeds)]
    return sum(result.status == "fail" for result in results), results[0].message.partition(";")[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=2000, help="for each right kernel (default: %(default)s)")
    parser.add_argument("--wrong-seeds", type=int, default=5, help="for each wrong kernel (default: %(default)s)")
    options = parser.parse_args()
    if min(options.seeds, options.wrong_seeds) < 1:
        parser.error("the numbers of seeds must be at least 1")
    torch.set_num_threads(1)
    right = [(name, ", ".join(op.dtypes), *count_alarms(op, options.seeds)) for name, op in OPS.items()]
    print_table(("Op", "Dtypes", "Alarms, torch", "Highest score", "Alarms, NumPy", "Highest score"), right)
    wrong = [(kernel.op, kernel.fault, kernel.report, *count_catches(kernel, options.wrong_seeds)) for kernel in WRONG]
    print_table(("Op", "Fault", "Report", f"Failures in {options.wrong_seeds} seeds", "Message"), wrong)
    alarms, caught = sum(row[2] + row[4] for row in right), sum(row[3] == options.wrong_seeds for row in wrong)
    print(f"{alarms} alarms for {2 * len(right)} right kernels in {options.seeds:,} seeds each")
    print(f"{caught} of {len(wrong)} wrong kernels fail under every seed")
    return exit_status(not alarms and caught == len(wrong), [])


if __name__ == "__main__":
    sys.exit(main())
