"""Which files go to pytest, and which of a test's parameter sets run."""

import itertools

import pytest

from goldens.execution.sources.adopt.discovery import style_of
from goldens.execution.sources.adopt.parameter_sets import spread

CLASS = "class T(TestCase):\n    def test_a(self): pass\n"


@pytest.mark.parametrize(
    ("text", "has_conftest", "is_script", "needs_pytest"),
    [
        (CLASS + "run_tests()", False, True, False),
        (CLASS + "run_tests()", True, True, False),
        (CLASS + "unittest.main()", False, True, False),
        (CLASS + "unittest.main()", True, False, True),
        ("import pytest\n" + CLASS + "run_tests()", False, True, True),
        ("def test_a(): pass", False, False, True),
        ("class TestMore(Base): pass", False, False, True),
        ("torch.ones(3).npu().exp()", True, True, False),
    ],
)
def test_the_style_of_a_file(tmp_path, text, has_conftest, is_script, needs_pytest):
    (file := tmp_path / "test_a.py").write_text(text)
    if has_conftest:
        (tmp_path / "conftest.py").touch()
    assert style_of(str(file)) == (is_script, needs_pytest)


def test_the_chosen_sets_use_every_value_and_a_higher_limit_keeps_them():
    grid = list(itertools.product(range(7), range(6), range(3)))
    chosen = spread(grid, 7)
    assert [set(column) for column in zip(*(grid[index] for index in chosen))] == [set(range(n)) for n in (7, 6, 3)]
    assert len(chosen) == 7 and set(chosen) < set(spread(grid, 12))
    assert spread(grid[:4], 7) == [0, 1, 2, 3]
