"""Indexed writes that hit one element twice. PyTorch does not say which write wins."""

import torch

from goldens.execution.tracing.rerun import Arguments, Rerun, native, run_step
from goldens.execution.tracing.trace import Ref, Step, Trace

_WRITES = ("scatter", "index_copy", "index_put", "_index_put_impl", "_unsafe_index_put", "put")


def has_contested_writes(trace: Trace, refs: list[Ref]) -> bool:
    steps = trace.behind(refs)
    plain = [step for step in steps if step.name in _WRITES and not (step.arg("accumulate") or step.arg("reduce"))]
    found = []

    def watching(step: Step, args: Arguments) -> object:
        if step in plain and (values := args.get("src", args.get("source", args.get("values")))) is not None:
            found.append(values.numel() > 1 and len((targets := _targets(step, args)).unique()) < targets.numel())
        return run_step(step, args)

    if plain:
        Rerun(trace, native, watching).run(steps[: steps.index(plain[-1]) + 1])
    return any(found)


def _targets(step: Step, args: Arguments) -> torch.Tensor:
    numbers = torch.arange(args["self"].numel()).view(args["self"].shape)
    if step.name == "scatter":
        return numbers.gather(args["dim"], args["index"])
    if step.name == "index_copy":
        return numbers.index_select(args["dim"], args["index"])
    return numbers.take(args["index"]) if step.name == "put" else torch.ops.aten.index(numbers, args["indices"])
