"""The code that makes cases from live Python objects, and so needs torch.

- ``python_suite``: runs a Python suite, and converts its ``CASES`` to data.
- ``opinfo``: makes cases from PyTorch's OpInfo samples, for ``goldens opinfo``.
- ``samples`` and ``signatures``: give ``goldens generate`` calls to start from, and the parameters of an op.
- ``parameter_names``: names the positional arguments of a replayed call, for reports.
- ``adopt/``: makes cases from test files that were written for torch_npu, for ``goldens adopt``.
- ``capture/``: makes cases from a running program, for ``goldens capture``.
- ``common/``: the code that these share, such as the serialization of arguments.
"""
