import pytest
from workspace import SCALAR_KERNELS

pytestmark = pytest.mark.slow


def test_programs_repeat_with_their_seed_and_pass_from_a_bundle(empty):
    def hashes(suite, *flags):
        empty.run("generate", f"--suite={suite}", "-j1", *flags)
        return [case["hash"] for _, case in sorted(empty.listed(suite).items())]

    empty.run("init", "--empty")
    first = hashes("first", "--programs=8", "--seed=5")
    assert len(set(first)) == 8
    assert hashes("fewer", "--programs=3", "--seed=5") == first[:3]
    assert not set(hashes("other", "--programs=3", "--seed=6")) & set(first)
    empty.run("record", "-j1", "first")
    empty.run("pack", "first", "-o", "programs.goldens")
    assert [result["status"] for result in empty.replay("--store=programs.goldens", env=SCALAR_KERNELS).results] == [
        "pass"
    ] * 8
    assert "at least 1" in empty.run("generate", "--suite=none", "--programs=0", code=2).text
