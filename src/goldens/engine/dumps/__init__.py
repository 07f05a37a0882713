"""`capture --dump` and `replay --dump`: cases and verdicts from the PyTorch dumps of msprobe, Ascend's debugging tool.

A *dump* is a folder with a ``dump.json``, which has an *entry* for each call, under a name such as
"Functional.linear.0.forward". Its task "tensor" also saves each tensor as a file, and "statistics" only describes it.
Nothing here imports torch. docs/dumps.md is the guide.

- ``reading``: finds dumps, and reads their entries and tensors.
- ``calls``: turns one entry into a case. It uses ``names``, ``autocast``, ``backward`` and ``recipes``.
- ``capturing``: writes the cases as a suite.
- ``judging``: judges the results in a dump. It makes each case again, and gives a verdict only if the hash is the same.
"""
