"""The inside of a worker process."""

import faulthandler
import gc
import os
import resource
import socket
import sys
from contextlib import suppress

import msgspec

from goldens.errors import GoldensError, describe
from goldens.model.tasks import Preparing, Ready, Refused, Setup, Task
from goldens.workers.channel import Channel


def main() -> None:
    descriptor = int(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    faulthandler.enable()
    os.set_inheritable(descriptor, False)
    channel = Channel(socket.socket(fileno=descriptor))
    with suppress(EOFError, ConnectionError):
        _serve(channel)
    os._exit(0)  # unloading torch takes longer than most runs' last hundred cases


def _serve(channel: Channel) -> None:
    setup = channel.receive(msgspec.msgpack.Decoder(Setup))
    gc.disable()  # importing torch makes a million objects and no garbage
    try:
        from goldens.execution.executor import Executor

        executor = Executor(setup, lambda finished: channel.send(Preparing(finished)), channel.send)
    except GoldensError as error:
        return channel.send(Refused(str(error)))
    except Exception as error:
        remedy = "install or reinstall the package that this names"
        return channel.send(Refused(f"a worker could not start ({describe(error, 600)}); {remedy}"))
    gc.freeze()
    gc.enable()
    channel.send(Ready(executor.environment, socket.gethostname(), executor.code))
    decoder = msgspec.msgpack.Decoder(list[Task])
    while True:
        for answer in executor.run(channel.receive(decoder)):
            channel.send(answer)
