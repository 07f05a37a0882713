"""Writes small dumps in the format of msprobe 26.2, so that the tests do not need that tool."""

import json
from collections import Counter

import torch
from torch.nn import functional as F

_OWNERS = {"Functional": F, "Torch": torch, "Tensor": torch.Tensor}


class DumpWriter:
    """One ``dump.json`` in ``folder``. Add calls with ``call`` and ``backward``, and then ``save`` it."""

    def __init__(self, folder, task="tensor"):
        self.folder, self.task, self.data, self._counts = folder, task, {}, Counter()
        (folder / "dump_tensor_data" if task == "tensor" else folder).mkdir(parents=True)

    def call(self, api, *args, kernel=None, **kwargs):
        """Call ``api``, such as "Functional.linear", or ``kernel`` in its place. Dump it, and return its result."""
        prefix, function = api.split(".")
        name = self._last = f"{api}.{self._counts[api]}.forward"
        self._counts[api] += 1
        entry = {
            "input_args": self._value(args, f"{name}.input"),
            "input_kwargs": self._value(kwargs, f"{name}.kwargs"),
        }
        result = (kernel or getattr(_OWNERS[prefix], function))(*args, **kwargs)
        output = result if isinstance(result, tuple) else (result,)
        self.data[name] = entry | {"output": self._value(output, f"{name}.output")}
        return result

    def backward(self, result, scale=1):
        """Dump the last autograd node of ``result``, from the latest call. ``scale`` makes its gradients wrong."""
        name = self._last.replace("forward", "backward")

        def hook(outgoing, incoming):
            outgoing = [gradient if gradient is None else gradient * scale for gradient in outgoing]
            self.data[name] = {
                "input": self._value(incoming, f"{name}.input"),
                "output": self._value(outgoing, f"{name}.output"),
            }

        result.grad_fn.register_hook(hook)
        result.backward(torch.randn_like(result))

    def save(self):
        index = {"task": self.task, "level": "L1", "framework": "pytorch", "dump_data_dir": "/gone", "data": self.data}
        (self.folder / "dump.json").write_text(json.dumps(index, indent=1))

    def _value(self, value, place):
        if place.endswith(".dtype"):
            return {"type": "torch.dtype", "value": str(value)}
        if place.endswith(".device"):
            return {"type": "torch.device", "value": "npu:0"}
        match value:
            case torch.Tensor():
                return self._tensor(value.detach(), place) | {"requires_grad": value.requires_grad}
            case torch.Size():
                return {"type": "torch.Size", "value": list(value)}
            case list() | tuple():
                return [self._value(item, f"{place}.{index}") for index, item in enumerate(value)]
            case dict():
                return {key: self._value(item, f"{place}.{key}") for key, item in value.items()}
            case slice():
                return {"type": "slice", "value": [value.start, value.stop, value.step]}
            case bool() | int() | float() | str():
                return {"type": type(value).__name__, "value": value}
        if value is ...:
            return {"type": "ellipsis", "value": "..."}
        return None if value is None else {}

    def _tensor(self, tensor, place):
        node = {"type": "torch.Tensor", "dtype": str(tensor.dtype), "shape": list(tensor.shape)}
        node |= dict.fromkeys(("Max", "Min", "Mean", "Norm"))
        if tensor.numel():
            node |= {"Max": tensor.max().item(), "Min": tensor.min().item()}
            node |= {"Mean": tensor.mean().item(), "Norm": tensor.norm().item()} if tensor.is_floating_point() else {}
            if self.task == "tensor":
                node["data_name"] = f"{place}.pt"
                torch.save(tensor.clone().contiguous(), self.folder / "dump_tensor_data" / node["data_name"])
        return node


def write_dump_of_the_guide(folder):
    """Write the dump that the script in docs/dumps.md would leave in ``folder``, on a device with a wrong ``gelu``."""
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in ((16, 64), (32, 64), (32,)))
    dump = DumpWriter(folder / "dump/step0/rank0")
    hidden = dump.call("Functional.linear", x, weight / 8, bias)
    hidden = dump.call("Functional.gelu", hidden, approximate="none", kernel=lambda x, **_: F.gelu(x) * 1.001)
    dump.call("Tensor.sum", hidden)
    dump.save()
