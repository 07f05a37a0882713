"""Runs a script that was written for several devices as a single process, with the collectives on the CPU."""

import os
from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

# What a launcher such as torchrun would set for a single process.
_ALONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


def install_distributed() -> None:
    """Patch ``torch.distributed``, ``DistributedDataParallel`` and ``spawn``, for the rest of the process.

    A group of one process needs no launcher, and contacts no other host. A larger group for devices raises
    ``RuntimeError``, because it would wait for processes that nothing has started.
    """
    init_group, new_group, start_parallel = dist.init_process_group, dist.new_group, DistributedDataParallel.__init__
    start_processes = torch.multiprocessing.spawn  # type: ignore[attr-defined]

    def init_process_group(*args: Any, **kwargs: Any) -> None:
        given = signature(init_group).bind(*args, **kwargs).arguments
        size = given.get("world_size", -1)
        size = size if size > 0 else int(os.environ.get("WORLD_SIZE", 1))
        if size > 1 and not _is_for_devices(given.get("backend")):
            return init_group(*args, **kwargs)
        if size > 1:
            raise RuntimeError(
                f"the script asks for {size} processes, but `goldens capture` runs only one; set its world size to 1"
            )
        for name, value in {**_ALONE, "GLOO_SOCKET_IFNAME": "lo"}.items():
            os.environ.setdefault(name, value)
        return init_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]

    def new_host_group(*args: Any, **kwargs: Any) -> Any:
        given = signature(new_group).bind(*args, **kwargs).arguments
        if _is_for_devices(given.get("backend")):
            given.update(backend=None, pg_options=None)
        given.pop("device_id", None)
        return new_group(**given)

    def parallel(
        self: Any, module: Any, device_ids: Any = None, output_device: Any = None, *rest: Any, **kw: Any
    ) -> None:
        start_parallel(self, module, None, None, *rest, **kw)

    def spawn(fn: Callable[..., Any], args: Any = (), nprocs: int = 1, join: bool = True, *rest: Any, **kw: Any) -> Any:
        if nprocs != 1 or not join:
            return start_processes(fn, args, nprocs, join, *rest, **kw)
        fn(0, *args)  # in this process, where its calls are seen
        return None

    vars(dist).update(init_process_group=init_process_group, new_group=new_host_group, is_hccl_available=lambda: True)
    vars(torch.multiprocessing).update(spawn=spawn)
    DistributedDataParallel.__init__ = parallel  # type: ignore[method-assign]


def _is_for_devices(backend: str | None) -> bool:
    """Return whether ``backend`` names the collective library of an NPU or of CUDA, as "cpu:gloo,npu:hccl" does."""
    return any(library in str(backend).lower() for library in ("hccl", "nccl"))
