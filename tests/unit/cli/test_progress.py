import pytest

from goldens.cli import progress


@pytest.mark.parametrize(
    ("seconds", "work", "expected"),
    [
        (15, None, "recording: 1/4, about 45 s left"),
        (600, None, "recording: 1/4, about 30 min left"),
        (3000, None, "recording: 1/4, about 2.5 h left"),
        (600, 100, "recording: 1/4, about 60 s left"),  # the first step was most of the work
    ],
)
def test_a_log_says_how_long_is_left(monkeypatch, capsys, seconds, work, expected):
    now = 0.0
    monkeypatch.setattr(progress.time, "monotonic", lambda: now)
    with progress.show_progress() as shown:
        now += 500  # an earlier stage, which must not count
        shown.begin("recording", 4, work and 110)
        now += seconds
        shown.advance(work=work)
        shown.advance(3, work and 10)
    assert capsys.readouterr().err.splitlines() == [expected, "recording: 4/4"]


def test_a_bar_says_how_long_is_left(monkeypatch, capsys):
    monkeypatch.setattr(progress.sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with progress.show_progress() as shown:
        shown.begin("recording", 4)
        shown.advance()
    drawn = capsys.readouterr().err
    assert "1/4" in drawn and " s left" in drawn
