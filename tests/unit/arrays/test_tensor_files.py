import json
import os

import numpy as np
import pytest
import torch

from goldens.arrays import dtypes
from goldens.arrays.tensor_files import read_tensor
from goldens.errors import Corrupt, GoldensError
from goldens.execution.base.tensors import to_array


@pytest.mark.parametrize("dtype", [name for name in dtypes.ITEM_SIZES if hasattr(torch, name)])
def test_a_pt_file_gives_the_bits_and_the_dtype_that_were_saved(tmp_path, dtype):
    tensor = (
        (torch.arange(96, dtype=torch.uint8) % (2 if dtype == "bool" else 90)).view(getattr(torch, dtype)).view(2, -1)
    )
    torch.save(tensor, tmp_path / "x.pt")
    saved = read_tensor(tmp_path / "x.pt")
    assert (dtypes.name_of(saved.values.dtype), saved.values.shape) == (dtype, tensor.shape)
    assert saved.values.tobytes() == to_array(tensor).tobytes() and saved[1:] == ("cpu", False)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pt_file_may_hold_views_parameters_and_nested_containers(tmp_path, protocol):
    x, layer, noted = torch.randn(4, 6, dtype=torch.complex64), torch.nn.Linear(2, 3), torch.ones(2)
    noted.note = "an attribute"
    tensors = {
        "view": x[1:, ::2].T,
        "conj": x.conj(),
        "neg": x.clone().conj().imag,
        "scalar": x[0, 0],
        "empty": x[:0],
        "noted": noted,
    }
    saved = {
        **tensors,
        "model": layer.state_dict(),
        "list": [1.5, None, (layer.bias,)],
        "size": x.shape,
        "dtype": x.dtype,
    }
    torch.save(saved, tmp_path / "x.pth", pickle_protocol=protocol)
    for key, tensor in (tensors | {"model.weight": layer.weight, "list.2.0": layer.bias}).items():
        np.testing.assert_array_equal(read_tensor(tmp_path / "x.pth", key).values, to_array(tensor), strict=True)
    with pytest.raises(GoldensError, match="name one with key; choose from conj, "):
        read_tensor(tmp_path / "x.pth")
    with pytest.raises(GoldensError, match="did you mean 'model.weight'"):
        read_tensor(tmp_path / "x.pth", "model.weigth")


def write_samples(folder):
    """Write the same values in each format, and return them."""
    values = np.arange(600, dtype=np.float32).reshape(20, 30)
    np.save(folder / "x.npy", np.asfortranarray(values).astype(">f4"))
    np.savez_compressed(folder / "x.npz", x=values)
    torch.save(torch.from_numpy(values), folder / "x.pt")
    header = json.dumps(
        {"__metadata__": {}, "x": {"dtype": "F32", "shape": [20, 30], "data_offsets": [8, 2408]}}
    ).encode()
    (folder / "x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8) + values.tobytes())
    return values


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.pt", "x.safetensors"])
def test_each_format_is_read_and_a_file_that_was_cut_off_is_refused(tmp_path, name):
    values, file = write_samples(tmp_path), tmp_path / name
    np.testing.assert_array_equal(read_tensor(file).values, values, strict=True)
    content = file.read_bytes()
    for size in (0, 5, 40, len(content) // 2, len(content) - 1):
        file.write_bytes(content[:size])
        with pytest.raises(Corrupt, match=f"{name} is damaged"):
            read_tensor(file)


def test_no_file_can_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"x": torch.ones(2), "other": MakesFolder()}, tmp_path / "x.pt")
    torch.save(MakesFolder(), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    np.save(tmp_path / "x.npy", np.array([MakesFolder()]))
    np.savez(tmp_path / "x.npz", x=np.array([MakesFolder()]))
    for name in ("x.pt", "old.pt", "x.npy", "x.npz"):
        with pytest.raises(GoldensError, match="could run code"):
            read_tensor(tmp_path / name)
    assert not (tmp_path / "made").exists()
