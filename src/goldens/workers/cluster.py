"""The same slots as actors on a Ray cluster. This is the only module that imports Ray."""

import logging
import os
import site
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from goldens.errors import GoldensError, describe
from goldens.model.results import Incident
from goldens.model.tasks import Ready, RecordTask, Refused, ReplayTask, Setup, Task
from goldens.version import __version__
from goldens.workers.pool import Pool
from goldens.workers.slot import Batch, Done, LocalSlot, Lost, Slot

_PATIENCE_SECONDS = 60  # for a cluster that has lost its last node of the kind
_VISIBLE_CARDS = {"npu": "ASCEND_RT_VISIBLE_DEVICES", "cuda": "CUDA_VISIBLE_DEVICES"}
_encode = msgspec.msgpack.encode


def _resource_of(device: str) -> str:
    """Ray names its resources after the devices, such as CPU and NPU."""
    return "GPU" if device == "cuda" else device.upper()


def _request_for(resource: str) -> dict[str, Any]:
    return {} if resource == "CPU" else {"num_gpus": 1} if resource == "GPU" else {"resources": {resource: 1}}


def visible_cards(device: str, assigned: Mapping[str, Sequence[object]]) -> dict[str, str]:
    """Return the variable under which a worker's card 0 is the one that Ray assigned. Ray may be told not to set it."""
    cards = assigned.get(_resource_of(device))
    return {_VISIBLE_CARDS[device]: ",".join(map(str, cards))} if cards and device in _VISIBLE_CARDS else {}


def loopback_only(home: Path) -> dict[str, str]:
    """Variables under which a cluster contacts nothing outside this machine. `home` is a scratch folder."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray probes clouds' metadata addresses
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",  # it reports once even when disabled
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # otherwise it finds its own address through a public server
    }


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


class RayPool(Pool):
    def __init__(self, setup: Setup, timeout: float, address: str) -> None:
        super().__init__(setup, timeout)
        self._address = address or os.environ.get("RAY_ADDRESS") or "local"
        self._ray: Any = None

    def _connect(self) -> Any:
        if self._ray is None:
            with _variables(self._settings()):
                try:
                    import ray
                except ImportError:
                    raise GoldensError("--ray needs Ray; install goldens with its extra, `[ray]`") from None
                if not ray.is_initialized():
                    self._start(ray)
            if not ray.cluster_resources().get(resource := _resource_of(self.setup.device)):
                raise GoldensError(f"the Ray cluster has no {resource} resource; add such a node, or change --device")
            self._ray = ray
        return self._ray

    def _settings(self) -> dict[str, str]:
        if self._address == "local":
            early = sys.modules.get("ray")  # Ray reads that variable once, as it is imported
            if early and not early.is_initialized() and early._private.ray_constants.ENABLE_RAY_CLUSTER:
                raise GoldensError(
                    "Ray is imported already, so it would reach outside; start it yourself with ray.init"
                )
            return loopback_only(Path(self.enter_context(tempfile.TemporaryDirectory(prefix="goldens-ray-"))))
        # Someone else's cluster. HOME stays, since it holds that cluster's token.
        on_loopback = self._address.startswith(("localhost:", "127."))
        return {"RAY_USAGE_STATS_ENABLED": "0"} | ({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if on_loopback else {})

    def _start(self, ray: Any) -> None:
        options = {"include_dashboard": False, "object_store_memory": 1 << 29} if self._address == "local" else {}
        try:
            ray.init(self._address, log_to_driver=False, logging_level=logging.ERROR, **options)
        except Exception as error:
            raise GoldensError(
                f"cannot reach Ray at '{self._address}' ({describe(error, 300)}); check the address"
            ) from None
        self.callback(ray.shutdown)

    def new_slot(self, number: int) -> Slot:
        return _RaySlot(self._connect(), self.setup, self.timeout)

    def default_jobs(self, case_bytes: int) -> int:
        return max(1, int(self._connect().cluster_resources().get(_resource_of(self.setup.device), 1)))

    def warm_up(self, jobs: int | None) -> None:
        self._add_slot()  # more might never be placed on a busy cluster


class _Actor:
    """Runs on a node. Its worker is a child process, so a case that kills it does not look like a lost node."""

    def __init__(self, setup: bytes, timeout: float, version: str) -> None:
        import ray

        self._node, self._version = ray.get_runtime_context().get_node_id()[:8], version
        self._scratch = tempfile.TemporaryDirectory(prefix="goldens-", ignore_cleanup_errors=True)
        given = msgspec.msgpack.decode(setup, type=Setup)
        cards = visible_cards(given.device, ray.get_runtime_context().get_accelerator_ids())
        self._slot = LocalSlot(replace(given, variables=given.variables | cards), timeout, self._scratch.name)

    def start(self) -> bytes:
        if self._version != __version__:
            return _encode(
                Refused(f"node {self._node} has goldens {__version__}; install {self._version} on every node")
            )
        try:
            return _encode(self._named(self._slot.start()))
        except GoldensError as error:
            return _encode(Refused(f"on node {self._node}: {error}"))

    def run(self, batch: bytes) -> bytes:
        events = self._slot.run(msgspec.msgpack.decode(batch, type=Batch))
        return _encode([replace(it, worker=self._named(it.worker)) if isinstance(it, Done) else it for it in events])

    def finish(self) -> bytes:
        with self._scratch:
            return _encode(self._slot.finish())

    def _named(self, ready: Ready) -> Ready:
        return replace(ready, node=f"{ready.node}/{self._node}")


class _RaySlot:
    def __init__(self, ray: Any, setup: Setup, timeout: float) -> None:
        self._ray, self._setup, self._timeout = ray, setup, timeout
        self._resource = _resource_of(setup.device)
        self._actor: Any = None
        self._aborted = False

    def start(self) -> Ready:
        wants = _request_for(self._resource)
        actor_class = self._ray.remote(num_cpus=1, scheduling_strategy="SPREAD", **wants)(_Actor)
        for _ in range(4):
            self._actor = actor_class.remote(_encode(self._setup), self._timeout, __version__)
            try:
                answer = self._get(self._actor.start.remote(), Ready | Refused)
            except Lost as lost:
                cause = lost
                continue
            if isinstance(answer, Refused):
                raise GoldensError(answer.message)
            return answer
        raise GoldensError(f"no Ray node could start a worker ({cause}); install goldens and torch on every node")

    def run(self, batch: Batch) -> Iterator[Done | Incident]:
        detached = Batch([_detached(task) for task in batch.tasks], batch.is_unit)
        yield from self._get(self._actor.run.remote(_encode(detached)), list[Done | Incident])

    def finish(self) -> Incident | None:
        if self._actor is None:
            return None
        actor = self._actor
        try:
            return None if self._aborted else self._get(actor.finish.remote(), Incident | None)
        except (Lost, GoldensError):
            return None
        finally:
            self._ray.kill(actor)

    def abort(self) -> None:
        self._aborted = True

    def _get(self, reference: Any, kind: Any) -> Any:
        last_seen = time.monotonic()
        try:
            while not self._ray.wait([reference], timeout=1)[0]:
                if self._aborted:
                    raise GoldensError("the run was stopped")
                if self._ray.cluster_resources().get(self._resource):
                    last_seen = time.monotonic()
                elif time.monotonic() - last_seen > _PATIENCE_SECONDS:
                    raise GoldensError(f"the Ray cluster has no {self._resource} left; add a node, and run this again")
            return msgspec.msgpack.decode(self._ray.get(reference), type=kind)
        except self._ray.exceptions.RayTaskError as error:
            raise GoldensError(f"a Ray node failed: {describe(error.cause)}") from None
        except self._ray.exceptions.RayError as error:
            self._actor = None
            raise Lost(describe(error, 300)) from None


def _detached(task: Task) -> Task:
    """Nodes share no filesystem with the parent, so files travel in the task."""
    if not isinstance(task, (RecordTask, ReplayTask)):
        return task
    task = replace(task, inputs={digest: blob.detached() for digest, blob in task.inputs.items()})
    return replace(task, golden=task.golden.detached()) if isinstance(task, ReplayTask) else task
