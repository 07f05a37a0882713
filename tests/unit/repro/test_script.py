import torch
from in_process import case_of, tensor

from goldens.execution.calling import programs
from goldens.repro.script import program_op_lines


def test_a_programs_graph_has_its_inputs_in_the_same_order_as_in_a_replay():
    calls = [{"op": "torch.sub", "args": [{"arg": 1}, {"arg": 0}]}]
    call = case_of(None, tensor([2]), tensor([2]), program=calls, returns={"result": 0}).call
    program, names, orders = call.programs[call.op], {"torch": torch}, []
    exec("\n".join(program_op_lines(program, {})[1:-1]), names)

    def backend(graph, inputs):
        orders.append([int(value[0]) for value in inputs])
        return graph.forward

    for function in (names["program"], programs.as_op_under_test(program, torch.device("cpu"), {}).function):
        torch.compile(function, backend=backend, fullgraph=True)(torch.zeros(2), torch.ones(2))
    assert orders == [[0, 1], [0, 1]]
