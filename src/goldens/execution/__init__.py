"""All the code that uses torch. The parent process never imports this package; only worker processes do.

The package has these layers. Each may import only the layers after it, which tests/test_architecture.py checks.

1. ``executor``: receives a worker's tasks, and passes each to the layer that does it. It starts from the state that
   ``preloading`` has made in the fork server, and ``compile_cache`` chooses where its compilers write.
2. ``sources``: makes cases from Python suites, OpInfo, existing tests and running models.
3. ``replay``: runs a case on a device, and judges the result against its golden.
4. ``record``: runs a case on the CPU, and makes its golden.
5. ``budgets``: chooses the rule for each result, and computes its reference values and error budget.
6. ``tracing``: lists the ATen ops that a call runs, and reruns them at another precision.
7. ``calling``: makes the call that a case describes, and observes everything that the call did.
8. ``devices``: one class for each kind of device.
9. ``base``: low-level helpers, including the private torch APIs that goldens uses.

There is one more rule: ``replay`` imports none of ``record``, ``budgets`` and ``tracing``, so it cannot compute a
reference.
"""
