"""PyTorch operators computed by OpenVINO's CPU plugin, for `goldens replay --impl`. KERNELS maps op to function.

Each call goes the way that a user's model does: torch traces it, OpenVINO's own PyTorch front end turns the trace
into OpenVINO's operations, and the CPU plugin runs those on inputs of the case's dtype. So every formula and kernel
is OpenVINO's. `supports(case_name)` says which cases of realistic.toml it can compute.
"""

import os
import sys
import warnings

# Before the import, which otherwise reports usage. Without this module OpenVINO uses a stub that sends nothing.
sys.modules["openvino_telemetry"] = None
# The plugin picks its kernels by the processor. This gives the same ones on every x86-64 machine.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")

import numpy as np  # noqa: E402
import openvino as ov  # noqa: E402
import torch  # noqa: E402

KERNELS = {}

_TORCH = """
    addmm argmax argsort atan2 bmm cos cumsum div erf erfinv exp expm1 fft.rfft linalg.vector_norm log log1p log2
    logsumexp matmul mean pow prod reciprocal rsqrt sigmoid sin sort sqrt std sum tanh topk var
"""
_FUNCTIONAL = """
    adaptive_avg_pool2d avg_pool2d batch_norm conv1d conv2d conv_transpose2d elu gelu grid_sample group_norm hardswish
    instance_norm interpolate layer_norm leaky_relu linear log_softmax logsigmoid max_pool2d mish normalize rms_norm
    scaled_dot_product_attention silu softmax softplus
"""
_LACKS = ("cross_entropy", "cross_entropy_each", "cummin", "cumprod", "lgamma", "logcumsumexp", "mse_loss")

_TYPES = {
    torch.float32: ov.Type.f32,
    torch.float16: ov.Type.f16,
    torch.bfloat16: ov.Type.bf16,
    torch.int64: ov.Type.i64,
}
_CORE = ov.Core()


def supports(case_name):
    return case_name.rpartition("/")[2].partition("[")[0] not in _LACKS


def _bytes(tensor):
    return tensor.data.reshape(-1).view(np.uint8)


def _to_openvino(tensor):
    found = ov.Tensor(_TYPES[tensor.dtype], list(tensor.shape))
    _bytes(found)[:] = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    return found


def _to_torch(tensor):
    dtype = next(dtype for dtype, kind in _TYPES.items() if kind == tensor.element_type)
    return torch.from_numpy(_bytes(tensor)).view(dtype).reshape(list(tensor.shape)).clone()


def compiled(function, tensors):
    """OpenVINO's build of `function` for these tensors. What torch computes while it traces is thrown away."""

    class Call(torch.nn.Module):
        def forward(self, *tensors):
            found = function(*tensors)
            if isinstance(found, tuple):
                return tuple(found)
            return torch.view_as_real(found) if found.is_complex() else found

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trace = torch.jit.trace(Call().eval(), tensors, check_trace=False)
        model = ov.convert_model(trace, example_input=tensors, input=[list(tensor.shape) for tensor in tensors])
    # AVX2 has no half-precision arithmetic. On a newer CPU, the plugin would choose it in spite of the limit, and fail.
    settings = {"INFERENCE_PRECISION_HINT": ov.Type.f32, "INFERENCE_NUM_THREADS": 1}
    return _CORE.compile_model(model, "CPU", settings)


def adapt(op):
    function = torch
    for part in op.split(".")[1:]:
        function = getattr(function, part)

    def kernel(*args, **kwargs):
        places = [i for i, value in enumerate(args) if isinstance(value, torch.Tensor)]
        tensors = tuple(args[i] for i in places)

        def call(*traced):
            given = dict(zip(places, traced))
            return function(*(given.get(i, value) for i, value in enumerate(args)), **kwargs)

        request = compiled(call, tensors).create_infer_request()
        for i, tensor in enumerate(tensors):
            request.set_input_tensor(i, _to_openvino(tensor))
        request.infer()
        found = tuple(map(_to_torch, request.output_tensors))
        if op == "torch.fft.rfft":
            return torch.view_as_complex(found[0])
        return found if len(found) > 1 else found[0]

    name = "openvino_" + op.rpartition(".")[2]
    globals()[name], KERNELS[op] = kernel, name


for _name in _TORCH.split():
    adapt("torch." + _name)
for _name in _FUNCTIONAL.split():
    adapt("torch.nn.functional." + _name)
