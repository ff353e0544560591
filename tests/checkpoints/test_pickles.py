import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from forerun.checkpoints.tensors import open_file
from forerun.errors import ModelError

both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "old"])


def save(contents, path, zipped=True):
    torch.save(contents, path, _use_new_zipfile_serialization=zipped)
    return path


def assert_same(opened, expected):
    assert opened.keys() == expected.keys()
    for name, tensor in expected.items():
        assert opened[name].shape == tensor.shape
        assert f"torch.{opened[name].dtype}" == str(tensor.dtype)
        assert opened[name].read().astype(np.float64).tolist() == tensor.double().tolist()


@both_formats
def test_every_type_and_view_reads_as_torch_saved_it(tmp_path, zipped):
    base = torch.randn(6, 10) * 50
    types = ["float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]
    tensors = {name: base.abs().to(getattr(torch, name)) for name in types} | {
        "whole": base,
        "transposed": base.T,
        "window": base[2:5, 1::3],
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 4),
        "parameter": torch.nn.Parameter(base + 1),
    }
    assert_same(open_file(save(tensors, tmp_path / "a.pt", zipped)), tensors)


def test_a_training_checkpoint_gives_only_its_weights(tmp_path):
    weights = torch.nn.Linear(3, 4).state_dict()
    contents = {"state_dict": weights, "step": 7, "optimizer": {"mean": torch.ones(3)}}
    assert_same(open_file(save(contents, tmp_path / "a.pt")), weights)


def test_an_archive_that_was_compressed_afterwards_still_reads(tmp_path):
    tensors = {"a": torch.randn(4, 4)}
    with (
        zipfile.ZipFile(save(tensors, tmp_path / "a.bin")) as plain,
        zipfile.ZipFile(tmp_path / "b.bin", "w", zipfile.ZIP_DEFLATED) as compressed,
    ):
        for name in plain.namelist():
            compressed.writestr(name, plain.read(name))
    assert_same(open_file(tmp_path / "b.bin"), tensors)


class TouchesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@both_formats
def test_no_code_from_a_checkpoint_runs(tmp_path, zipped):
    marker = tmp_path / "marker"
    path = save({"a": TouchesAFile(marker)}, tmp_path / "a.pt", zipped)
    with pytest.raises(ModelError, match="no code from a checkpoint is run"):
        open_file(path)
    assert not marker.exists()


@both_formats
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_truncated_file_is_named_when_it_is_opened(tmp_path, zipped, share):
    path = save({"a": torch.randn(64, 64)}, tmp_path / "a.bin", zipped)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(ModelError, match=r"a\.bin is truncated or damaged"):
        open_file(path)


@pytest.mark.parametrize("name", ["a.bin", "a.safetensors"])
def test_a_git_lfs_pointer_is_named_as_such(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    with pytest.raises(ModelError, match="Git LFS pointer"):
        open_file(tmp_path / name)
