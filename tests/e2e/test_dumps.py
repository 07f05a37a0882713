"""`capture --dump` and `replay --dump`. The replays run in this process, since they start no worker."""

import json
import shutil
import zipfile

import pytest
import torch
from dump_writer import DumpWriter
from torch.nn import functional as F
from workspace import Workspace, flip_bit

import goldens
from goldens.engine.dumps.calls import dumped_call
from goldens.engine.dumps.reading import find_dumps
from goldens.errors import GoldensError, Unrecordable
from goldens.model.inputs import InputCache

LINEAR, SETITEM = "Functional.linear.0.forward", "Tensor.__setitem__.0.forward"
LEFT_OUT = {
    "NPU.npu_swiglu.0.forward",
    "Tensor.stride.0.forward",
    "Functional.linear.0.backward",
    "Torch.load.0.forward",
    "Torch.norm.1.forward",
}


def write_calls(folder, task="tensor"):
    """Write a dump with each kind of call that needs care."""
    torch.manual_seed(0)
    dump, x, weight = DumpWriter(folder, task), torch.randn(2, 8, 64), torch.randn(16, 64)
    dump.backward(dump.call("Functional.linear", x.clone().requires_grad_(), weight, torch.ones(16)))
    dump.call("Functional.linear", x, weight, torch.ones(16))  # the same call again
    with torch.autocast("cpu", torch.bfloat16):
        dump.call("Functional.linear", x, weight.repeat(2, 1), None)
    dump.call("Functional.layer_norm", x.half(), (64,), kernel=lambda x, shape: F.layer_norm(x.float(), shape))
    dump.backward(dump.call("Functional.gelu", x.clone().requires_grad_(), approximate="tanh"))
    dump.backward(dump.call("Functional.softmax", x.half().requires_grad_(), dim=-1, dtype=torch.float32))
    dump.backward(
        dump.call("Functional.layer_norm", x, x.shape[-1:], weight[0].clone().requires_grad_(), weight[1], 1e-6)
    )
    dump.call("Functional.softmax", x.masked_fill(x > 1, -torch.inf), -1, dtype=None)
    dump.call("Functional.dropout", x, 0.1, False, False)
    dump.call("Functional.batch_norm", x, torch.zeros(8), torch.ones(8), None, None, True)
    dump.call("Functional.cross_entropy", weight, torch.tensor([-100, *range(15)]))
    dump.call("Tensor.to", x, torch.bfloat16)
    dump.call("Tensor.to", x, torch.device("cpu"), torch.float16)
    dump.call("Tensor.to", x, "npu:0", kernel=lambda x, device: x)
    dump.call("Tensor.mul_", x.clone(), 3)
    dump.call("Tensor.__setitem__", x.clone(), (..., slice(1, None), 0), 2.5)
    dump.call("Tensor.__bool__", torch.tensor(True))
    dump.call("Tensor.transpose", x, 0, 2)
    dump.call("Torch.topk", x, 3)
    dump.call("Torch.rsqrt", x.square() + 1e-3)
    dump.call("Torch.cat", [torch.empty(0), x], dim=-2)
    dump.call("Torch.full", (3,), 1.5, device="npu", kernel=lambda size, value, device: torch.full(size, value).half())
    dump.call("Torch.einsum", "abc,dc->abd", x, weight)
    dump.call("Torch.vector_norm", x, 2, kernel=torch.linalg.vector_norm)
    dump.call("Torch.norm", weight, ord=1, kernel=torch.linalg.norm)
    dump.call("NPU.npu_swiglu", x, kernel=torch.neg)
    dump.call("Tensor.stride", x.mT)
    dump.call("Torch.load", "secret.pt", kernel=lambda name: x)
    dump.call("Torch.norm", weight, 1, kernel=torch.linalg.norm)
    dump.data["Module.fc.Linear.forward.0"] = dump.data[LINEAR]
    dump.save()
    return dump


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("dumped"))
    workspace.calls = write_calls(workspace.path / "dump/step0/rank0").data.keys() - {"Module.fc.Linear.forward.0"}
    workspace.run("init", "--empty")
    workspace.output = workspace.run("capture", "--suite=d", "--dump=dump").text
    workspace.run("record", "-j1")
    return workspace


@pytest.fixture
def dump(captured, tmp_path):
    return shutil.copytree(captured.path / "dump/step0/rank0", tmp_path / "copy")


def judged(workspace, dump, *select):
    """Return the run of `replay --dump`, and its results by the name of the case without its suite."""
    run = goldens.replay(select, store=workspace.store, dump=dump, out=dump.parent / "run.jsonl")
    return run, {result.case.partition("/")[2]: result for result in run.results()}


def not_passed(results):
    return {name: result.status for name, result in results.items() if result.status != "pass" and name != SETITEM}


def change(dump, tensor, function):
    file = dump / "dump_tensor_data" / f"{tensor}.pt"
    torch.save(function(torch.load(file)), file)


def test_every_call_that_can_be_a_case_is_one_and_a_right_dump_passes(captured, dump):
    run, results = judged(captured, dump)
    assert results.keys() == captured.calls - LEFT_OUT and list(results)[0] == LINEAR
    assert not_passed(results) == {} and results[SETITEM].status == "skip" and run.exit_code == 0
    assert "args[1], args[2]" in results["Functional.batch_norm.0.forward"].notes[-1]
    assert "NPU.npu_swiglu.0.forward and 3 more" in " ".join(run.header.notes)
    assert "25 of the 29 forward calls" in captured.output and "torch_npu.npu_swiglu (1)" in captured.output


def test_the_cases_replay_on_a_device_and_the_run_has_reports(captured):
    assert set(captured.replay("d").statuses().values()) == {"pass"}
    assert "PASSED" in captured.replay("--dump=dump/step0", "--html=run.html").text
    assert "cannot go with --repeat" in captured.replay("--dump=dump", "--repeat=2", code=2).text


@pytest.mark.parametrize(
    "tensor",
    [
        f"{LINEAR}.output.0",
        "Functional.linear.1.forward.output.0",
        "Functional.dropout.0.forward.output.0",
        "Functional.softmax.0.forward.output.0",
        "Functional.softmax.0.backward.output.0",
        "Functional.gelu.0.backward.output.0",
        "Functional.layer_norm.1.backward.output.1",
        "Tensor.mul_.0.forward.output.0",
        "Tensor.to.2.forward.output.0",
        "Tensor.transpose.0.forward.output.0",
        "Torch.topk.0.forward.output.0",
    ],
)
def test_a_result_that_is_slightly_too_large_fails_its_call_and_no_other(captured, dump, tensor):
    change(dump, tensor, lambda values: values * 1.001)
    run, results = judged(captured, dump)
    assert not_passed(results) == {tensor.partition(".output")[0]: "fail"} and run.exit_code == 1


def test_a_result_of_other_inputs_gets_no_verdict(captured, dump):
    change(dump, "Torch.topk.0.forward.input.0", lambda x: x.masked_fill(x == x.min(), -9))  # the result is still right
    index = json.loads((dump / "dump.json").read_text())
    index["data"]["Tensor.mul_.0.forward"]["input_args"][1]["value"] = 4
    del index["data"]["Torch.cat.0.forward"], index["data"]["Torch.rsqrt.0.forward"]["output"]
    (dump / "dump.json").write_text(json.dumps(index))
    run, results = judged(captured, dump)
    assert run.exit_code == 2 and results["Torch.rsqrt.0.forward"].unchecked
    assert not_passed(results) == {
        "Torch.topk.0.forward": "stale",
        "Tensor.mul_.0.forward": "stale",
        "Torch.cat.0.forward": "missing",
        "Torch.rsqrt.0.forward": "skip",
    }


def test_a_wrong_dtype_is_not_taken_for_autocast_and_a_wrong_shape_fails(empty):
    dump, x = DumpWriter(empty.path / "dump"), torch.randn(4, 8)
    dump.call("Functional.gelu", x.half(), kernel=lambda x: F.gelu(x.float()))
    dump.call("Torch.neg", x, kernel=lambda x: -x.mT)
    dump.call("Tensor.chunk", x, 2, kernel=lambda x, count: x.chunk(4))
    dump.save()
    empty.run("init", "--empty")
    empty.run("capture", "--suite=d", "--dump=dump")
    empty.run("record", "-j1")
    messages = [result.message for result in judged(empty, empty.path / "dump")[1].values()]
    assert "found float32" in messages[0] and "found (8, 4)" in messages[1] and "2 results, found 4" in messages[2]


def test_the_readable_calls_of_a_damaged_dump_still_count(captured, dump, empty):
    text = (dump / "dump.json").read_text().replace('"Torch.topk.0.forward": {', '"Torch.topk.0.forward": {\0\0')
    (dump / "dump.json").write_text(text[: text.index('"Torch.norm.0.forward"') + 80])
    (dump / "dump_tensor_data/Tensor.mul_.0.forward.input.0.pt").unlink()
    flip_bit(dump / "dump_tensor_data/Torch.rsqrt.0.forward.output.0.pt", 3000)
    change(dump, "Tensor.transpose.0.forward.output.0", lambda values: values[:1])
    change(dump, f"{LINEAR}.output.0", lambda values: values * 1.001)
    run, results = judged(captured, dump)
    assert run.exit_code == 2 and "cut off or damaged" in " ".join(run.header.notes)
    assert not_passed(results) == {
        LINEAR: "fail",
        **dict.fromkeys(("Torch.topk.0.forward", "Torch.norm.0.forward", "Tensor.mul_.0.forward"), "missing"),
        **dict.fromkeys(("Torch.rsqrt.0.forward", "Tensor.transpose.0.forward"), "corrupt"),
    }
    empty.run("init", "--empty")
    done = empty.run("capture", "--suite=d", "--dump", dump, "--op=Tensor.*", "--op=rsqrt", "--limit=1", code=1)
    assert all(words in done.text for words in ("cut off", "input.0.pt is missing", "output.0.pt is damaged"))
    functions = {name.split(".")[1] for name in empty.listed()}
    assert functions == {"to", "__setitem__", "__bool__", "transpose", "rsqrt"} and len(empty.listed()) == 5


def test_each_rank_is_judged_by_its_own_results(empty):
    for rank in (0, 1):
        dump = DumpWriter(empty.path / f"dump/step0/rank{rank}")
        dump.call("Torch.exp", torch.arange(9.0), kernel=lambda x, rank=rank: x.exp() + rank)
        dump.save()
    empty.run("init", "--empty")
    empty.run("capture", "--suite=d", "--dump=dump")
    empty.run("record", "-j1")
    assert not_passed(judged(empty, empty.path / "dump")[1]) == {"rank1/Torch.exp.0.forward": "fail"}
    assert not_passed(judged(empty, empty.path / "dump/step0/rank0")[1]) == {"rank1/Torch.exp.0.forward": "missing"}


def test_the_run_names_the_device_that_held_the_results_so_that_its_policy_applies(captured, dump, empty):
    file = dump / "dump_tensor_data/Torch.rsqrt.0.forward.output.0.pt"
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(b"X\x03\0\0\0cpu", b"X\x05\0\0\0npu:0"))
    change(dump, f"{LINEAR}.output.0", lambda values: values * 1.001)
    empty.copy_store(captured.store).policy(f'[[xfail]]\ncase = "d/{LINEAR}"\ndevice = "npu"\nreason = "known"')
    run, results = judged(empty, dump)
    assert (results["Torch.rsqrt.0.forward"].device, results[LINEAR].device) == ("npu:0", "cpu")
    assert run.header.device == "npu" and not_passed(results) == {LINEAR: "xfail"} and run.exit_code == 0


def test_statistics_give_valid_recipes_and_no_verdict(captured, empty):
    entries = write_calls(empty.path / "dump", "statistics").data
    empty.run("init", "--empty")
    assert "25 of the 29 forward calls" in empty.run("capture", "--suite=d", "--dump=dump/dump.json").text
    for name in (LINEAR, "Torch.rsqrt.0.forward", "Functional.softmax.1.forward"):
        call, node = dumped_call("d", find_dumps(empty.path)[0], name).case.call, entries[name]["input_args"][0]
        values = InputCache().build(call, call.tensors(), None)["args[0]"].values
        assert (values.min(), values.max(), list(values.shape)) == (node["Min"], node["Max"], node["shape"])
        assert name != LINEAR or values.std() == pytest.approx(1, abs=0.1)
    empty.run("record", "-j1", f"d/{LINEAR}")
    for workspace, folder in (
        (empty, empty.path / "dump"),
        (captured, empty.path / "dump"),
        (empty, captured.path / "dump"),
    ):
        run, results = judged(workspace, folder, f"d/{LINEAR}")
        assert run.exit_code == 2 and "task 'tensor'" in results[LINEAR].message


def test_a_tensor_that_msprobe_did_not_save_whole_gives_no_case(dump):
    (read,) = find_dumps(dump)
    change(dump, f"{LINEAR}.input.0", lambda x: torch.cat([x, x])[:2])
    with pytest.raises(Unrecordable, match="slice"):
        dumped_call("d", read, LINEAR)
    read.calls[LINEAR]["input_args"][0] |= {"Max": None, "data_name": "absent.pt"}
    with pytest.raises(Unrecordable, match="FRACTAL_NZ"):
        dumped_call("d", read, LINEAR)
    read.calls[LINEAR]["input_args"][0]["data_name"] = "../../other.pt"
    with pytest.raises(GoldensError, match="outside"):
        dumped_call("d", read, LINEAR)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (None, "no dump.json"),
        ("", "cut off"),
        ("[1]", "not from msprobe"),
        ('{"framework": "mindspore", "data": {}}', "only those of pytorch"),
        ('{"level": "L0", "data": {"Module.fc.Linear.forward.0": {}}}', "level L1"),
    ],
)
def test_what_is_no_dump_of_calls_is_refused(captured, tmp_path, index, message):
    if index is not None:
        (tmp_path / "dump.json").write_text(index)
    assert message in captured.run("capture", "--suite=other", "--dump", tmp_path, code=2).text
