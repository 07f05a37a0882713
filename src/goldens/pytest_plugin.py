"""`pytest --goldens PATH`. Without that flag it adds its options and imports nothing more."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("goldens", "replaying goldens").addoption
    add("--goldens", metavar="PATH", help="collect an item for each case and mode of this store or bundle")
    add("--goldens-device", default="npu", metavar="DEVICE", help="npu (default), npu:0,1, cuda or cpu")
    add("--goldens-mode", default="eager,compiled", metavar="MODES", help="default eager,compiled; also dynamic")
    add("--goldens-backend", default="inductor", metavar="NAME", help="a torch.compile backend (default inductor)")
    add("--goldens-baseline", metavar="NAME", help="default main")
    add("--goldens-tag", action="append", default=[], metavar="TAG", help="only cases with this tag")
    add("--goldens-impl", action="append", default=[], metavar="OP=FILE.py:FUNCTION", help="a kernel in an op's place")
    add("--goldens-import", action="append", default=[], metavar="MODULE", help="load an extension in the worker")
    add("--goldens-timeout", type=float, metavar="SECONDS", help="for each case")
    add("--goldens-allow-code", action="store_true", help="let a bundle's Python run")
    add("--goldens-any-soc", action="store_true", help="run cases that are meant for other chips too")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("goldens") is not None:
        from goldens.pytest_items import Replaying

        config.pluginmanager.register(Replaying(config), "goldens-replaying")
