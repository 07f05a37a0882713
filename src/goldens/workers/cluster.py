"""``RayPool``: a pool whose workers run on the nodes of a Ray cluster, for ``--ray``.

A *slot* holds one worker process at a time, and replaces it when it dies. Here each slot is a Ray actor that wraps an
ordinary ``LocalSlot`` on its node. Tasks and answers cross the cluster as MessagePack bytes. This is the only module
that imports Ray.
"""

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

from goldens.errors import GoldensError, describe_exception
from goldens.model.results import Incident
from goldens.model.tasks import Ready, RecordTask, Refused, ReplayTask, Setup, Task
from goldens.version import __version__
from goldens.workers.fork_server import ForkServer
from goldens.workers.pool import Pool
from goldens.workers.slot import Batch, Done, LocalSlot, Lost, Slot

_NODE_WAIT_SECONDS = 60  # how long to wait for a new node after the last node with the device is lost
_VISIBLE_CARDS = {"npu": "ASCEND_RT_VISIBLE_DEVICES", "cuda": "CUDA_VISIBLE_DEVICES"}
_encode = msgspec.msgpack.encode


def _resource_of(device: str) -> str:
    """Return the name of the Ray resource for ``device``, such as "CPU", "GPU" or "NPU"."""
    return "GPU" if device == "cuda" else device.upper()


def _request_for(resource: str) -> dict[str, Any]:
    """Return the options of ``ray.remote`` that reserve one card of ``resource``. The CPU needs none."""
    return {} if resource == "CPU" else {"num_gpus": 1} if resource == "GPU" else {"resources": {resource: 1}}


def visible_cards(device: str, assigned: Mapping[str, Sequence[object]]) -> dict[str, str]:
    """Return the environment variable that makes the card that Ray assigned a worker's card 0.

    ``assigned`` gives the card ids by resource. The result is empty if there is no card, or no such variable for
    ``device``. Ray usually sets this variable itself, but it can be configured not to.
    """
    cards = assigned.get(_resource_of(device))
    return {_VISIBLE_CARDS[device]: ",".join(map(str, cards))} if cards and device in _VISIBLE_CARDS else {}


def loopback_only(home: Path) -> dict[str, str]:
    """Return environment variables under which a new Ray cluster contacts nothing outside this machine.

    ``home`` is a scratch folder that becomes HOME. An empty Ray configuration file is written there.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray probes clouds' metadata addresses
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",  # Ray reports once even when that is disabled
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # otherwise Ray finds its own address through a public server
    }


@contextmanager
def _temporary_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables inside a ``with`` block, and restore the old values afterwards."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


class RayPool(Pool):
    """Workers on the Ray cluster at ``address``. The connection is made on first use.

    An empty address means ``RAY_ADDRESS`` if that is set, or else a new cluster on this machine alone.
    """

    def __init__(self, setup: Setup, timeout: float, address: str) -> None:
        super().__init__(setup, timeout)
        self._address = address or os.environ.get("RAY_ADDRESS") or "local"
        self._ray: Any = None

    def _connect(self) -> Any:
        """Return the ``ray`` module, connected. Raise ``GoldensError`` if Ray, the cluster or the device is missing."""
        if self._ray is None:
            with _temporary_environment(self._ray_variables()):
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

    def _ray_variables(self) -> dict[str, str]:
        """Return the environment variables to set while Ray is imported and started, which limit what it contacts."""
        if self._address == "local":
            imported_ray = sys.modules.get(
                "ray"
            )  # Ray reads RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER only when it is imported
            if (
                imported_ray
                and not imported_ray.is_initialized()
                and imported_ray._private.ray_constants.ENABLE_RAY_CLUSTER
            ):
                raise GoldensError(
                    "Ray is imported already, so it would reach outside; start it yourself with ray.init"
                )
            return loopback_only(Path(self.enter_context(tempfile.TemporaryDirectory(prefix="goldens-ray-"))))
        # This is an existing cluster. HOME is not changed, because it holds the token for that cluster.
        on_loopback = self._address.startswith(("localhost:", "127."))
        return {"RAY_USAGE_STATS_ENABLED": "0"} | ({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if on_loopback else {})

    def _start(self, ray: Any) -> None:
        """Start or join the cluster, and arrange to disconnect when the pool closes."""
        options = {"include_dashboard": False, "object_store_memory": 1 << 29} if self._address == "local" else {}
        try:
            ray.init(self._address, log_to_driver=False, logging_level=logging.ERROR, **options)
        except Exception as error:
            raise GoldensError(
                f"cannot reach Ray at '{self._address}' ({describe_exception(error, 300)}); check the address"
            ) from None
        self.callback(ray.shutdown)

    def new_slot(self, number: int) -> Slot:
        return _RaySlot(self._connect(), self.setup, self.timeout)

    def default_jobs(self, case_bytes: int) -> int:
        """Return one worker for each core or card in the cluster. ``case_bytes`` is ignored."""
        return max(1, int(self._connect().cluster_resources().get(_resource_of(self.setup.device), 1)))

    def warm_up(self, jobs: int | None) -> None:
        """Start one worker, whatever ``jobs`` is."""
        self._add_slot()  # only one, since a busy cluster may never have room for more


class _Actor:
    """The Ray actor that holds a ``LocalSlot`` on a node. Its methods take and return MessagePack bytes.

    The worker is a separate process, so a case that kills the worker does not look like a lost node.
    """

    def __init__(self, setup: bytes, timeout: float, version: str) -> None:
        import ray

        self._node, self._version = ray.get_runtime_context().get_node_id()[:8], version
        decoded = msgspec.msgpack.decode(setup, type=Setup)
        cards = visible_cards(decoded.device, ray.get_runtime_context().get_accelerator_ids())
        self._server = ForkServer(replace(decoded, variables=decoded.variables | cards))
        self._slot = LocalSlot(self._server, timeout)

    def start(self) -> bytes:
        """Start the worker and return ``Ready``. Return ``Refused`` if that fails, or if goldens' version differs."""
        if self._version != __version__:
            return _encode(
                Refused(f"node {self._node} has goldens {__version__}; install {self._version} on every node")
            )
        try:
            return _encode(self._with_node_id(self._slot.start()))
        except GoldensError as error:
            return _encode(Refused(f"on node {self._node}: {error}"))

    def run(self, batch: bytes) -> bytes:
        """Run a batch, and return the list of all its answers and incidents."""
        events = self._slot.run(msgspec.msgpack.decode(batch, type=Batch))
        return _encode(
            [
                replace(event, worker=self._with_node_id(event.worker)) if isinstance(event, Done) else event
                for event in events
            ]
        )

    def finish(self) -> bytes:
        """Let the worker exit, stop the fork server, and return the incident or None."""
        with self._server:
            return _encode(self._slot.finish())

    def _with_node_id(self, ready: Ready) -> Ready:
        return replace(ready, node=f"{ready.node}/{self._node}")


class _RaySlot:
    """The parent's side of a slot on a Ray node. It implements ``Slot`` by calling an ``_Actor``."""

    def __init__(self, ray: Any, setup: Setup, timeout: float) -> None:
        self._ray, self._setup, self._timeout = ray, setup, timeout
        self._resource = _resource_of(setup.device)
        self._actor: Any = None
        self._aborted = False

    def start(self) -> Ready:
        """Create an actor and start its worker. Try up to four times if the node is lost meanwhile."""
        resource_options = _request_for(self._resource)
        actor_class = self._ray.remote(num_cpus=1, scheduling_strategy="SPREAD", **resource_options)(_Actor)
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
        detached = Batch([_with_files_inline(task) for task in batch.tasks], batch.is_unit)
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
        """Make the thread that waits for the actor raise an error, within about a second."""
        self._aborted = True

    def _get(self, object_ref: Any, result_type: Any) -> Any:
        """Wait for the result of an actor's method, and decode it as ``result_type``.

        Raise ``Lost`` if the actor is gone. Raise ``GoldensError`` if the method raised, if the slot was aborted, or if
        the cluster has had no node with the device for too long.
        """
        last_seen = time.monotonic()
        try:
            while not self._ray.wait([object_ref], timeout=1)[0]:
                if self._aborted:
                    raise GoldensError("the run was stopped")
                if self._ray.cluster_resources().get(self._resource):
                    last_seen = time.monotonic()
                elif time.monotonic() - last_seen > _NODE_WAIT_SECONDS:
                    raise GoldensError(f"the Ray cluster has no {self._resource} left; add a node, and run this again")
            return msgspec.msgpack.decode(self._ray.get(object_ref), type=result_type)
        except self._ray.exceptions.RayTaskError as error:
            raise GoldensError(f"a Ray node failed: {describe_exception(error.cause)}") from None
        except self._ray.exceptions.RayError as error:
            self._actor = None
            raise Lost(describe_exception(error, 300)) from None


def _with_files_inline(task: Task) -> Task:
    """Return ``task`` with the bytes of its input files and its golden, since nodes cannot read the parent's disk."""
    if not isinstance(task, (RecordTask, ReplayTask)):
        return task
    task = replace(task, inputs={digest: blob.with_data() for digest, blob in task.inputs.items()})
    return replace(task, golden=task.golden.with_data()) if isinstance(task, ReplayTask) else task
