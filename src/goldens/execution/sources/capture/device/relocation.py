"""Sends a script's calls from its device to the CPU, and turns the device's autocast into the CPU's."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from goldens.execution.base import internals
from goldens.execution.base.tensors import HOST
from goldens.execution.sources.capture.device.own_code import OwnCode
from goldens.execution.sources.common.device_stub import NPU
from goldens.execution.sources.common.function_names import name_of_function
from goldens.execution.sources.common.trees import leaves, map_leaves
from goldens.model.ops import short_name

CUDA = "cuda"
TRANSFER = "torch_npu.contrib.transfer_to_npu"  # importing this module makes "cuda" mean the NPU
_WHERE = ("device", "is_cpu", "is_cuda")  # the properties that say where a tensor is
# A device's autocast runs these functions in float32, but the CPU's does not (torch_npu/csrc/aten/AutoCastOps.cpp).
_FLOAT32_UNDER_AUTOCAST = frozenset(
    """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow __pow__ __rpow__ softplus
    layer_norm group_norm cosine_similarity dist pdist renorm logsumexp softmax log_softmax cumprod cumsum norm
    vector_norm matrix_norm sum""".split()  # noqa: SIM905
)
_AUTOCAST_DTYPE = torch.float16  # the default on both devices
_BEFORE_TORCHS_OWN = 11  # a priority for ``torch.load``. The CPU has 10, and the devices have 20 and more.


class Relocation(TorchFunctionMode):
    """A mode that replaces "npu" and "cuda" by the CPU in the arguments of each torch call.

    Once the script has named a device, ``own_code`` sees every tensor on that device, and so takes the branches that it
    takes there. torch and other libraries see the CPU. ``note`` takes a message for the user. Call ``install`` once,
    for the places that a mode cannot see.
    """

    def __init__(self, own_code: OwnCode, note: Callable[[str], None]) -> None:
        super().__init__()
        self._own_code, self._note, self._has_device_autocast = own_code, note, False
        self._named = ""  # the type of device that the script named last

    def on_host(self, device: Any) -> Any:
        """Return the CPU if ``device`` means an NPU or a CUDA device, as a plain index does. Otherwise return it."""
        if not (kind := _device_type(device)):
            return device
        if not self._named:
            self._note("the CPU ran in the device's place. Libraries that look at a tensor's device saw the CPU")
        self._named = self._named if self._named and type(device) is int else kind
        return HOST

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = short_name(name_of_function(function)), dict(kwargs or {})
        if name in _WHERE and function is not torch.device and self._named and self._own_code.who_called() == "script":
            return self._where(name, function, args[0])
        if "device" in kwargs and function is not torch.device:
            kwargs["device"] = self.on_host(kwargs["device"])
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if name == "to" and len(args) > 1:
            args = args[0], self.on_host(args[1]), *args[2:]
        elif name == "type":
            args = tuple(map(_host_type, args))
        elif name in _FLOAT32_UNDER_AUTOCAST and self._is_autocast_on() and not _names_a_dtype(args, kwargs):
            args, kwargs = map_leaves([args, kwargs], torch.Tensor, _widened)
        return function(*args, **kwargs)

    def _where(self, name: str, getter: Callable[..., Any], tensor: torch.Tensor) -> Any:
        """Return the property ``name`` that ``tensor`` would have on the device. ``getter`` reads the real one."""
        if not tensor.is_cpu:
            return getter(tensor)
        is_transferred = TRANSFER in sys.modules
        device = torch.device(NPU if is_transferred else self._named, 0)
        return {"device": device, "is_cpu": False, "is_cuda": is_transferred or self._named == CUDA}[name]

    def install(self) -> None:
        """Patch what names a device outside any torch call, for the rest of the process."""
        internals.redirect_default_device(self.on_host)
        torch.serialization.register_package(
            _BEFORE_TORCHS_OWN,
            lambda storage: None,
            lambda storage, location: storage if self.on_host(location) is HOST else None,
        )
        set_default_type = torch.set_default_tensor_type
        vars(torch).update(Generator=_Generator, set_default_tensor_type=lambda t: set_default_type(_host_type(t)))
        methods = {
            CUDA: lambda tensor, *_, **__: tensor.to(CUDA),
            "pin_memory": lambda tensor, *_, **__: tensor,
            "is_pinned": lambda tensor, *_, **__: True,
            "record_stream": lambda tensor, stream: None,
            "is_npu": property(lambda tensor: self._named == NPU or TRANSFER in sys.modules),
        }
        for name, method in methods.items():
            setattr(torch.Tensor, name, method)
        self._install_autocast()

    def _is_autocast_on(self) -> bool:
        """Return whether the CPU's autocast is on in the place of a device's."""
        return self._has_device_autocast and torch.is_autocast_enabled(HOST.type)

    def _install_autocast(self) -> None:
        """Make ``autocast``, the functions that go with it, and ``GradScaler`` act on the CPU in a device's place."""
        start_autocast, start_scaler = torch.autocast.__init__, torch.amp.GradScaler.__init__
        is_enabled, dtype_of = torch.is_autocast_enabled, torch.get_autocast_dtype

        def autocast(
            self_: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: bool | None = None
        ) -> None:
            if (host := _host_name(device_type)) != device_type:
                dtype = dtype or get_autocast_dtype(device_type)
                self._has_device_autocast |= bool(enabled)
            start_autocast(self_, host, dtype, enabled, cache_enabled)

        def is_autocast_enabled(device_type: str = CUDA) -> bool:
            return self._is_autocast_on() if device_type in (NPU, CUDA) else is_enabled(device_type)

        def get_autocast_dtype(device_type: str = CUDA) -> torch.dtype:
            if device_type in (NPU, CUDA):
                return dtype_of(HOST.type) if is_autocast_enabled(device_type) else _AUTOCAST_DTYPE
            return dtype_of(device_type)

        def scaler(self_: Any, device: str = CUDA, *args: Any, **kwargs: Any) -> None:
            start_scaler(self_, _host_name(device), *args, **kwargs)

        def for_host(decorator: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(decorator)
            def decorate(*args: Any, device_type: str, **kwargs: Any) -> Any:
                return decorator(*args, device_type=_host_name(device_type), **kwargs)

            return decorate

        torch.autocast.__init__ = autocast  # type: ignore[method-assign, assignment]
        torch.amp.GradScaler.__init__ = scaler  # type: ignore[method-assign, assignment]
        vars(torch.amp).update(custom_fwd=for_host(torch.amp.custom_fwd), custom_bwd=for_host(torch.amp.custom_bwd))
        vars(torch).update(
            is_autocast_enabled=is_autocast_enabled,
            get_autocast_dtype=get_autocast_dtype,
            get_autocast_gpu_dtype=get_autocast_dtype,
        )


def _device_type(device: Any) -> str:
    """Return "npu" or "cuda" if ``device`` means such a device, and otherwise "". A plain index means an NPU."""
    if type(device) is int:
        return NPU
    kind = str(device).partition(":")[0] if isinstance(device, (str, torch.device)) else ""
    return kind if kind in (NPU, CUDA) else ""


def _host_name(device_type: Any) -> Any:
    """Return "cpu" for the name of an NPU or a CUDA device, and any other value unchanged."""
    return HOST.type if _device_type(device_type) else device_type


def _names_a_dtype(args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether a call chooses the dtype of its result, which autocast then leaves alone."""
    return kwargs.get("out") is not None or bool(leaves([args, kwargs], torch.dtype))


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """Return a half-precision ``tensor`` in float32, and any other tensor unchanged."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _host_type(value: Any) -> Any:
    """Return "torch.HalfTensor" for a name such as "torch.cuda.HalfTensor", and any other value unchanged."""
    return value.replace(f".{CUDA}.", ".").replace(f".{NPU}.", ".") if isinstance(value, str) else value


_HostGenerator = torch.Generator


class _GeneratorClass(type):
    """Makes every generator count as an instance of ``_Generator``."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _HostGenerator)


class _Generator(metaclass=_GeneratorClass):
    """Replaces ``torch.Generator``. It makes a generator for the CPU, whatever the ``device``."""

    def __new__(cls, device: Any = HOST) -> Any:
        return _HostGenerator()
