"""Fused attention in half precision. Every such kernel rounds its weights before the second product."""

from typing import Any

import torch

from goldens.execution.tracing.rerun import Arguments, run_step, with_changed_inputs
from goldens.execution.tracing.trace import Step

_FUSED = "_scaled_dot_product_flash_attention_for_cpu"
_UNFUSED = "_safe_softmax"  # the mark of attention's plain path, which a CPU computes in float32


def is_attention(step: Step) -> bool:
    return step.name.startswith((_FUSED, _UNFUSED))


def with_rounded_weights(dtype: torch.dtype, generator: torch.Generator, step: Step, args: Arguments) -> Any:
    def moved(tensor: torch.Tensor) -> torch.Tensor:
        noise = torch.rand(tensor.shape, generator=generator, dtype=tensor.dtype) - 0.5
        return tensor + tensor * noise * torch.finfo(dtype).eps

    if step.name in (_UNFUSED, "_softmax_backward_data"):
        return moved(run_step(step, args))
    if step.name.startswith(_FUSED):
        # The weights cannot be reached, and moving what they multiply does the same to each product.
        factors = ("value", "grad_out", "key", "query") if step.name.endswith("backward") else ("value",)
        return run_step(step, with_changed_inputs(step, args, moved, lambda name, ref: name in factors))
    return run_step(step, args)
