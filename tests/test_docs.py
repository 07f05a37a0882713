"""The manual's `sh` blocks run, page by page. A block that starts with a file's name is saved under it first."""

import hashlib
import os
import random
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from dump_writer import write_dump_of_the_guide
from workspace import ROOT, STAND_IN, Workspace, forking_command

from goldens.cli.parser import build
from goldens.suites.calls import parse_case

README, CHINESE_README = ROOT / "README.md", ROOT / "README.zh.md"
PAGES = sorted([*ROOT.glob("[CR]*.md"), *(ROOT / "docs").glob("*.md")])
PAGES_TO_RUN = [page for page in PAGES if "```sh" in page.read_text() and page != CHINESE_README]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
# Two of the shipped cases replace the whole store, so that a page's unfiltered commands are quick.
SUM = """
[[case]]
name = "rows"
op = "torch.sum"
matrix = { shape = [[8, 32], [8, 8, 8, 2048]] }
args = [{ shape = "$shape", dtype = "float32", normal = [0, 2000] }, -1]
tags = ["core"]
"""


def code_blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def on_one_core():
    """Limit this process to one core, so that each command starts one worker."""
    os.sched_setaffinity(0, [random.choice(list(os.sched_getaffinity(0)))])


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("docs"))
    workspace.recorded("sum.toml", SUM)
    return workspace.store


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    """A folder with a `goldens` command that forks its processes."""
    script = tmp_path_factory.mktemp("bin") / "goldens"
    script.write_text(f'#!/bin/sh\nexec {shlex.join(forking_command())} "$@"\n')
    script.chmod(0o755)
    return script.parent


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES_TO_RUN, ids=lambda page: page.name)
def test_its_commands_run(empty, store, commands, page):
    if "goldens init " not in page.read_text():
        empty.copy_store(store)
    if page.name == "dumps.md":
        write_dump_of_the_guide(empty.path)
    real_command = [Path(sys.executable).parent]
    folders = real_command if page == README else [commands, *real_command]
    env = {**os.environ, **STAND_IN, "PATH": ":".join(map(str, [*folders, os.environ["PATH"]]))}
    for language, block in code_blocks(page):
        if language in ("toml", "python", "bash"):
            empty.write(block.splitlines()[0].removeprefix("# "), block)
        for line in block.splitlines() if language == "sh" else ():
            done = subprocess.run(
                line, shell=True, cwd=empty.path, env=env, capture_output=True, text=True, preexec_fn=on_one_core
            )
            assert done.returncode == int("# exits 1" in line), line + done.stdout + done.stderr
            assert "Traceback" not in done.stderr
            if line.startswith("goldens init"):
                for suite in empty.store.glob("cases/*"):
                    suite.unlink()
                empty.suite("sum.toml", SUM)


@each_page
def test_its_links_scripts_and_flags_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\(([\w/.]*)(?:#([\w-]+))?\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    assert [script for script in re.findall(r"tools/[\w./]*\w", text) if not (ROOT / script).exists()] == []
    modules = re.findall(r"-m (tools[\w.]*\w)", text)
    assert [module for module in modules if not (ROOT / f"{module.replace('.', '/')}.py").exists()] == []
    flags = {flag for parser in build()[1].values() for flag in parser._option_string_actions}
    assert set(re.findall(r"`(--(?!goldens|quick|lf|junitxml)[\w-]+)", text)) <= flags


def test_the_chinese_readme_has_the_same_commands_and_output():
    assert code_blocks(CHINESE_README) == code_blocks(README) != []


def test_the_hash_example_is_correct():
    (text,) = re.findall(r"```json\n(.*)\n```", (ROOT / "docs/formats.md").read_text())
    fields = {"op": "torch.sum", "args": [{"shape": [4, 4], "dtype": "float32", "uniform": [-1, 1]}]}
    assert parse_case("s", "c", fields).hash == hashlib.sha256(text.encode()).hexdigest()
