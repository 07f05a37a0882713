"""Reading, writing and selecting cases, and reading the policy file. Nothing here imports torch.

A case is one named call, and a suite is a TOML or Python file of cases. docs/cases.md describes both kinds of file.

- ``catalog``: finds and loads the suites of a store. Start here.
- ``toml_suite`` and ``matrix``: read and write TOML suites.
- ``authoring``: the public classes and functions for Python suites.
- ``evaluated``: the cases of a Python suite, saved as data.
- ``calls``: checks the fields of one case and converts them to the canonical form, which is hashed. It uses
  ``arguments``, ``tensors``, ``programs`` and ``given``.
- ``file_tensors``: reads the tensors that a TOML suite takes from files.
- ``selection``: picks the cases that a command's arguments name.
- ``policy_file`` and ``policy_editing``: read and edit ``policy.toml``.
- ``text`` and ``imports``: decode files, and find what a Python file imports.
"""
