import json
import os
import time
from collections import Counter

import pytest
from workspace import DROPS_LAST, TESTS

STATUSES = {"P": "pass", "F": "fail", "E": "error", "X": "xfail", "Y": "xpass", "S": "skip", "M": "missing"}
HEADER = json.loads((TESTS / "frozen/1.0/run.jsonl").read_text().splitlines()[0])


def write_run(workspace, name, results, day=0, finished=True, environment=None, **header):
    started = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(1.8e9 + 86400 * day))
    header = {**HEADER, "started": started, "planned": {"eager": list(results)}, **header}
    lines = [header | {"environment": HEADER["environment"] | (environment or {})}]
    lines += [
        {"type": "result", "case": case, "hash": "a", "mode": "eager", **fields} for case, fields in results.items()
    ]
    lines += [
        {"type": "footer", "counts": Counter(fields["status"] for fields in results.values()), "seconds": 1}
    ] * finished
    workspace.write(name, "".join(json.dumps(line) + "\n" for line in lines))
    return name


def write_daily_runs(workspace, statuses_by_case, unfinished=(), environments=None):
    """Write one run a day. Each case has a letter of STATUSES for each day, or a dot if that run lacks the case."""
    return [
        write_run(
            workspace,
            f"runs/{day}.jsonl",
            {
                case: {"status": STATUSES[letters[day]]}
                for case, letters in statuses_by_case.items()
                if letters[day] != "."
            },
            day,
            day not in unfinished,
            (environments or {}).get(day),
        )
        for day in range(len(next(iter(statuses_by_case.values()))))
    ]


def case_histories(workspace, *runs):
    return {line["case"]: line for line in workspace.run("history", *runs, "--json").json}


def trends(workspace, *runs):
    return {case: (history["trend"], history["since"]) for case, history in case_histories(workspace, *runs).items()}


def test_each_trend_and_when_it_began(empty):
    wanted = {
        "PPPPPP": ("passing", 0),
        "FEFXXF": ("failing", 0),
        "PPPFFF": ("regressed", 3),
        "FFPPPP": ("fixed", 2),
        "XXXYYP": ("fixed", 3),
        "PPFFPP": ("fixed", 4),
        "PPFPPP": ("flaky", 2),
        "PFFPPF": ("flaky", 1),
        "..PP.P": ("passing", 2),
        "PF....": ("regressed", 1),
        "FFSSSM": ("failing", 0),
        "PS.SFX": ("regressed", 4),
    }
    runs = write_daily_runs(empty, {letters: letters for letters in [*wanted, "SSSSSS"]})
    assert trends(empty, *runs) == {letters: (trend, runs[day]) for letters, (trend, day) in wanted.items()}
    assert case_histories(empty, *runs)["PF...."]["last_judged"] == runs[1]
    text = empty.run("history", *runs).out
    assert "SSSSSS: skipped or unchecked in every run" in text
    assert text.endswith("6 runs: 3 regressed, 2 flaky, 2 failing, 3 fixed, 2 passing\n")


def test_old_flakiness_is_forgotten_and_a_folder_is_read_by_date(empty):
    runs = write_daily_runs(empty, {"calm": "PFPFP" + "P" * 9, "not yet": "PFPFPFP" + "P" * 7})
    assert trends(empty, "runs") == {"calm": ("fixed", runs[4]), "not yet": ("flaky", runs[1])}
    assert "give them oldest first" in empty.run("history", *sorted(runs)).out


def test_history_names_what_changed_in_that_run(empty):
    environments = {1: {"cann": "8.2"}, 2: {"cann": "8.3"}, 3: {"cann": "8.3"}}
    runs = write_daily_runs(empty, {"broke": "PPFF", "fixed at once": "PFPP"}, environments=environments)
    found = case_histories(empty, *runs)
    assert found["broke"]["changed"] == ["cann 8.2 -> 8.3"] and found["fixed at once"]["trend"] == "fixed"
    assert "changed then: cann 8.2 -> 8.3" in empty.run("history", *runs).out


def test_an_unfinished_run_fixes_nothing(empty):
    statuses_by_case = {"not reached": "FF..", "reached": "FFPP", "breaks": "PPPF", "new": "...P"}
    runs = write_daily_runs(empty, statuses_by_case, unfinished=(2, 3))
    with (empty.path / runs[3]).open("a") as file:
        file.write('{"type":"result","case":"not reached","hash":"a","mode":"eager","status":"pa')
    found = {case: trend for case, (trend, _) in trends(empty, *runs).items()}
    assert found == {"not reached": "failing", "reached": "failing", "breaks": "regressed", "new": "passing"}


def test_a_pass_on_another_device_fixes_nothing(empty):
    environments = {day: {"device": device} for day, device in enumerate(["npu", "npu", "cpu", "npu"])}
    runs = write_daily_runs(empty, {"broken": "FFP.", "still": "FFPF", "repaired": "FFPP"}, environments=environments)
    assert trends(empty, *runs) == {
        "broken": ("failing", runs[0]),
        "still": ("failing", runs[0]),
        "repaired": ("fixed", runs[3]),
    }
    assert "are of cpu AVX512 and npu" in empty.run("history", *runs).out


def details(workspace, old, new):
    return {line["case"]: line["detail"] for line in workspace.run("diff", old, new, "--json").json}


def test_a_race_is_not_fixed_by_fewer_calls(empty):
    failures = {case: {"status": "fail", "calls": 10, "wrong_calls": n} for case, n in {"rare": 2, "sure": 10}.items()}
    passes = dict.fromkeys(failures, {"status": "pass"})
    runs = [write_run(empty, "0.jsonl", failures, repeat=10), write_run(empty, "1.jsonl", passes, 1)]
    assert trends(empty, *runs) == {"rare": ("failing", runs[0]), "sure": ("fixed", runs[1])}
    assert "repeat 10 -> 1" in empty.run("diff", *runs).out
    assert details(empty, *runs) == {
        "rare": "fail -> pass; perhaps by chance, with fewer calls: only 2 of 10 had failed",
        "sure": "fail -> pass",
    }
    passes = dict.fromkeys(failures, {"status": "pass", "calls": 10})
    runs.append(write_run(empty, "2.jsonl", passes, 2, repeat=10))
    assert trends(empty, *runs)["rare"] == ("fixed", runs[2])
    assert details(empty, runs[0], runs[2])["rare"] == "fail -> pass"


def test_diff_gives_no_budgets_for_two_failures_that_none_measures(empty):
    def failing(day):
        outputs = {"output": {"digest": str(day), "score": None}}
        return write_run(empty, f"{day}.jsonl", {"a": {"status": "fail", "outputs": outputs}}, day)

    (change,) = empty.run("diff", failing(0), failing(1), "--json").json
    assert (change["change"], change.get("detail", "")) == ("drifted", "")


def test_diff_calls_an_expected_failure_that_passes_fixed_and_nothing_else(empty):
    output = empty.run("diff", *write_daily_runs(empty, {"a": "XY", "b": "PP"})).out
    assert "1 fixed" in output and "pass in neither run" not in output


def test_an_empty_file_and_an_odd_name_do_not_break_the_history(empty):
    write_daily_runs(empty, {"a": "PF"})
    empty.write("runs/2.jsonl", "")
    (empty.path / "runs/1.jsonl").rename(empty.path / "runs" / os.fsdecode(b"\xff.jsonl"))
    assert trends(empty, "runs") == {"a": ("regressed", "runs/\\xff.jsonl")}
    assert "runs/2.jsonl: empty, so left out" in empty.run("history", "runs", "--html", "h.html").out
    assert "empty" in empty.run("history", "runs/2.jsonl", code=2).text


def test_shards_are_one_run_whether_apart_or_joined(empty):
    def shard(day, number, status):
        return write_run(empty, f"{day}-{number}.jsonl", {f"c{number}": {"status": status}}, day, shard=[number, 2])

    files = [shard(0, 1, "pass"), shard(0, 2, "fail"), shard(1, 1, "pass"), shard(2, 1, "fail"), shard(2, 2, "pass")]
    assert trends(empty, *files) == {"c1": ("regressed", "2-1.jsonl"), "c2": ("fixed", "2-2.jsonl")}
    assert "1-1.jsonl: some of its run's shards are absent" in empty.run("history", *files).out
    empty.write("joined.jsonl", "".join((empty.path / name).read_text() for name in files[3:]))
    assert "3 runs: 1 regressed, 1 fixed" in empty.run("history", *files[:3], "joined.jsonl").out


def write_scores(workspace, scores):
    def result(score, day):
        timing = {"median": 1e-3 * (1 + day), "spread": 0, "samples": 9, "yardstick": 1}
        return {"status": "pass", "outputs": {"output": {"digest": "", "score": score}}, "time": timing}

    return [
        write_run(workspace, f"{day}.jsonl", {case: result(series[day], day) for case, series in scores.items()}, day)
        for day in range(9)
    ]


SCORES = {
    "<script>alert(1)</script>": [0.1 * day for day in range(9)],
    "steady": [0.9] * 9,
    "one odd night": [0.1] * 8 + [0.8],
    "falls": [0.9 - 0.1 * day for day in range(9)],
}


def test_a_share_of_the_budget_that_creeps_up_is_shown(empty):
    runs = write_scores(empty, SCORES)
    creeps = {case: history["creep"] for case, history in case_histories(empty, *runs).items() if "creep" in history}
    assert creeps == {"<script>alert(1)</script>": {"first": 0.1, "latest": 0.7}}
    assert "10% -> 70%" in empty.run("history", *runs).out


@pytest.mark.slow
def test_the_page_has_the_grid_and_the_trends(empty, page):
    runs = write_scores(empty, SCORES)
    runs.append(write_run(empty, "last.jsonl", {"steady": {"status": "fail"}}, 9, environment={"cann": "9"}))
    empty.run("history", *runs, "--html", "h.html")
    page.goto((empty.path / "h.html").as_uri())
    assert page.locator(".row td:nth-child(2)").all_inner_texts()[:2] == ["steady", "<script>alert(1)</script>"]
    colour = "(canvas, at) => [...canvas.getContext('2d').getImageData(canvas.width * at, 2, 1, 1).data]"
    strip = page.locator(".row canvas").first
    assert [strip.evaluate(colour, at)[0] > 180 for at in (0.85, 0.95)] == [False, True]  # red in the last run
    page.locator(".row").first.click()
    detail = page.locator(".detail")
    assert "cann unset -> 9" in detail.inner_text() and detail.locator("canvas").count() == 2
    page.get_by_role("button", name="1 creeping").click()
    assert page.locator(".row").count() == 1


@pytest.mark.slow
def test_real_runs_and_the_first_releases_without_torch(empty):
    old = TESTS / "frozen/1.0/run.jsonl"
    empty.copy_store(TESTS / "frozen/1.0/store")
    empty.replay(out="1.jsonl")
    empty.write("blocked/torch.py", "raise SystemExit('history imported torch')")
    found = empty.run("history", old, "1.jsonl", "--json", env={"PYTHONPATH": "blocked"}).json
    assert [
        (history["case"].partition("/")[2], history["trend"]) for history in found if history["trend"] != "passing"
    ] == [("softmax", "fixed")]


@pytest.mark.slow
def test_an_edited_kernel_is_named(small):
    for day, source in enumerate([DROPS_LAST.replace("[:, :-1]", ""), DROPS_LAST]):
        small.write("mine.py", source)
        small.replay("--impl=torch.sum=mine.py:kernel", out=f"{day}.jsonl", code=day)
    assert "the code of mine.py" in small.run("history", "0.jsonl", "1.jsonl").out


def test_a_damaged_or_absent_run_is_named(empty):
    runs = write_daily_runs(empty, {"a": "PP"})
    assert "nowhere.jsonl" in empty.run("history", *runs, "nowhere.jsonl", code=2).text
    assert "is not a report" in empty.run("history", *runs, "--html", runs[0], code=2).text
    empty.write(runs[1], (empty.path / runs[1]).read_text().replace('"pass"}', '"pas"}', 1))
    assert "1.jsonl, line 2, is damaged" in empty.run("history", *runs, code=2).text
