"""Lets a script that was written for an NPU or for CUDA run unchanged, with the CPU in the device's place.

The script finds a machine with one NPU. Every tensor is really on the CPU.

- ``stubs`` installs everything, and imitates ``torch.npu``, ``torch.cuda`` and the rest of ``torch_npu``.
- ``relocation`` sends the calls that name a device to the CPU, and turns the device's autocast into the CPU's.
- ``own_code`` tells the script's own code, which sees the device, from torch, which must not.
- ``formulas`` computes torch_npu's fused ops with plain torch ops.
- ``distributed`` runs a script for several devices as a single process.
"""
