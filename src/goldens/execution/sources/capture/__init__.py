"""``goldens capture``: cases from the calls that a user's script makes while it runs on the CPU.

``main`` runs the script, and ``watching`` intercepts its calls. There are two levels: ``op_calls`` makes a case of
an ATen op's call, and ``module_calls`` makes a case of a module's call. ``retention`` chooses which calls to keep,
and ``coverage`` counts the work that they cover. ``device/`` puts the CPU in the place of an NPU or a CUDA device.
"""
