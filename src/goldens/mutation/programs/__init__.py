"""Small random programs that aim at a compiler, for ``goldens generate --programs``.

A *step* adds one call to a program, or a few calls that belong together. A *theme* chains steps into a structure that
compilers often get wrong, such as a write through a view between two reads. A program has one or two themes.

- builder.py holds the program so far. It tries each new call on the CPU, and keeps track of shared memory.
- steps.py is the table type for steps. moves.py, arithmetic.py, indexing.py, writes.py and patterns.py are the tables.
- samples.py makes a step from the sample calls of an op that no table has.
- themes.py chains the steps, and suite.py writes the programs as a suite.

The ideas come from three fuzzers, and none of their code is used:

- NNSmith (Liu et al., ASPLOS 2023) grows a graph one op at a time, and keeps it valid at each step.
- NeuRI (Liu et al., ESEC/FSE 2023) inserts recorded calls of an op, so that the op needs no hand-written shape rule.
- PyTorch's torchfuzz (tools/experimental/torchfuzz) varies strides and dtypes along with the ops.
"""
