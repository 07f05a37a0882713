import os
import shutil
import sys
import tempfile
from collections import Counter

import pytest
from hypothesis import settings
from playwright.sync_api import sync_playwright
from workspace import SMALL, Workspace

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Files with the most slow tests first, so that no worker is left alone with one of them at the end."""
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: (-slow[item.path], item.path))


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """One compile cache for the whole test run, which spares probing the C++ compiler in each test."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("GOLDENS_")]:
            patch.delenv(name)
        shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
        patch.setenv("GOLDENS_COMPILE_CACHE", str(shared / "compiled"))
        patch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # spares a trial build for each instruction set in a new cache
        with tempfile.TemporaryDirectory() as servers:  # they leave when it goes
            patch.setenv("FORK_SERVERS", servers)
            yield


@pytest.fixture(autouse=True)
def reset_dynamo():
    """Reset dynamo after each test. It remembers shapes, and would make them symbolic in a later test's graph."""
    yield
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset()


@pytest.fixture
def empty(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture(scope="session")
def small_store(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("small"))
    workspace.recorded("small.toml", SMALL)
    return workspace.store


@pytest.fixture
def small(empty, small_store):
    """Four recorded cases: two sums, a cummin and a fill."""
    return empty.copy_store(small_store)


@pytest.fixture
def page():
    browser_path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))))
    quiet = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path, args=quiet).new_context(offline=True).new_page()
        trouble = []
        page.on("request", lambda request: request.url.startswith("file:") or trouble.append(request.url))
        for event in ("pageerror", "dialog"):
            page.on(event, lambda what: trouble.append(what))
        yield page
        assert not trouble
