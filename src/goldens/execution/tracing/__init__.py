"""Tracing a call on the CPU, and running the trace again at another precision.

A trace is the list of ATen ops that one call ran. Recording reads it to choose a comparison rule for each result, and
reruns it to compute the float64 reference and the error budget (see ../budgets/). Replay never uses this package.

tracer.py makes a trace, trace.py has its types, rerun.py runs it again, and aten.py classifies the ATen ops.
remembered.py spares traced calls the large matrix products that the process has computed before.
"""
