"""``goldens adopt``: run test files without an NPU, and make cases of the calls that they would send to one.

The test files run unmodified. They import a stub of ``torch_npu``. Every tensor is really on the CPU, and a mark on its
storage says whether it would be on the NPU. docs/adopting.md is the user's guide.

How one test becomes cases:

1. ``workflows/adopt.py`` starts ``main.py``. That installs the stubs, and forks a process for each test file
   (``isolation.py``). ``running.py`` loads the file and runs each of its tests, directly (``discovery.py``) or
   through pytest (``pytest_session.py``, ``parameter_sets.py``).
2. The stubs replace ``torch_npu`` and ``torch.compile`` (``stubs.py``), the test frameworks (``frameworks.py``), the
   assertions (``assertions.py``) and named dimensions (``named_dims.py``). They also replace a plugin's ops
   (``plugin_ops.py``), and the modules that cannot be imported (``plugin_imports.py``).
3. ``watcher.py`` sees each outermost torch call. ``call_kinds.py`` classifies it, ``relocation.py`` redirects it to the
   CPU, ``plain_call.py`` runs it, and ``placement.py`` marks which results would be on the NPU.
4. A call that would run on the NPU becomes a *candidate* (``candidate_log.py``). ``inputs.py`` serializes its
   arguments. A random input that ``draws.py`` recognizes becomes a recipe, and any other input keeps its values.
5. When the test ends, ``checking.py`` checks each candidate as ``record`` would, and writes the cases. It also writes
   why the others were left out. The parent process reads these lines and stores the suite.

Two kinds of call need more work. Both use the *tape*, a list of all the torch calls of the test (``tape.py``).

- A function under ``torch.compile`` is not compiled. It runs, and its calls become one program (``compiled.py``).
- A *custom op*, such as ``torch_npu.npu_rms_norm``, cannot run on the CPU. The test gets a *placeholder* for its result
  (``placeholder.py``, ``placeholder_calls.py``), which records how the test indexes, reshapes or casts that result
  (``expressions.py``). When the test asserts that the result equals known values (``comparisons.py``, ``source.py``),
  those values become the op's reference (``reference_matches.py``). ``custom_ops.py`` then makes the candidate, with
  ``custom_op_under_test.py``, ``references.py`` and ``result_dtype.py``.
"""
