import torch

from goldens import Case, uniform


def steps(x):
    return (x.log().exp() * 4).floor()


CASES = [
    Case("function", steps, [uniform((33,), "float32", 1, 2, put=[[0, 1.25], [1, 1.5], [2, 1.75]])]),
    Case("stored", "torch.cummin", [(torch.arange(900.0) % 7).view(30, 30).T, 0]),
]
