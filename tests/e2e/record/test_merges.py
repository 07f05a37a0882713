"""`record` after git has merged two branches of a store."""

import subprocess

import pytest

NEG = "[[case]]\nname = '{}'\nop = 'torch.neg'\nargs = [{{ shape = [{}], dtype = 'float32', uniform = [1, 2] }}]\n\n"
SCALED = """
from goldens import Case, uniform

def scaled(x):
    return x * {}

CASES = [Case("scaled", scaled, [uniform((4,), "float32", 1, 2)]), Case("neg", "torch.neg", [uniform(({},), "float32")])]
"""


def merge(workspace, file, texts, merged, style="merge"):
    """Record the case file with ``texts`` as the ancestor, as theirs and as ours. Merge them, and write ``merged``."""

    def git(*arguments):
        settings = [
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "-c",
            f"merge.conflictStyle={style}",
        ]
        return subprocess.run(["git", *settings, *arguments], cwd=workspace.store, capture_output=True).returncode

    workspace.suite(file, "")
    git("init", "--initial-branch=ancestor")
    for branch, text in zip(("", "theirs", "ours"), texts):
        assert not branch or git("checkout", "-b", branch, "ancestor") == 0
        workspace.recorded(file, text, "--accept")
        assert git("add", "--all") == git("commit", "--message=Record") == 0
    assert git("merge", "theirs") == 1
    workspace.suite(file, merged)
    manifest = workspace.store / "baselines/main" / f"{file.partition('.')[0]}.jsonl"
    assert "<<<<<<<" in manifest.read_text()
    return manifest


@pytest.mark.parametrize("style", ["merge", "diff3"])
def test_one_record_joins_added_edited_and_removed_cases_and_computes_nothing(empty, style):
    a, edited_a, b, c, gone = (NEG.format(*pair) for pair in (("a", 3), ("a", 9), ("b", 4), ("c", 5), ("d", 6)))
    manifest = merge(empty, "s.toml", (a + gone, edited_a + b + gone, a + c), edited_a + b + c, style)
    conflicted = manifest.read_bytes()
    assert "run `goldens record`" in empty.run("list", code=2).text
    assert "unresolved merge" in empty.run("record", "--check", code=1).text and manifest.read_bytes() == conflicted
    assert "3 up to date" in empty.run("record").text
    assert len(manifest.read_text().splitlines()) == 3
    assert empty.replay().statuses() == dict.fromkeys("abc", "pass")


def test_two_goldens_of_one_case_both_stay_until_accept(empty):
    texts = [SCALED.format(factor, size) for factor, size in ((1, 3), (2, 4), (3, 5))]
    manifest = merge(empty, "s.py", texts, texts[2])
    for _ in range(2):
        done = empty.run("record", "-j1", code=1)
        assert "two goldens" in done.text and "--accept" in done.text
        assert manifest.read_text().count('"s/scaled"') == 2 and len(manifest.read_text().splitlines()) == 3
    assert "s/scaled" in empty.run("gc", code=2).text
    assert "1 accepted" in empty.run("record", "-j1", "--accept").text
    assert empty.replay().statuses() == {"scaled": "pass", "neg": "pass"}
