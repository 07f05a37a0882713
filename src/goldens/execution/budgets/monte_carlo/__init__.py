"""The rounding error estimate of the ``calibrated`` rule, which is Monte Carlo arithmetic applied to whole ATen ops.

The call's trace is rerun several times with small random errors added at each op that rounds. How far the results move
shows how far a correct kernel may be from the float64 reference. Start at calibration.py, which has the source.

- step_errors.py and op_families/ say how large each op's random errors are. error_growth.py helps with long sums.
- noise.py adds the errors, and distances.py measures how far the results move.
- native_errors.py and half_steps.py estimate the further error of roundings to half precision.
- weight_products.py makes the runs cheaper for a call with large weights.
- ulps.py gives the error that is allowed in the last steps.
"""
