"""The target's states for each conversation, on disk, one file each."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from forerun.training.files import load_tensors, save_tensors

# float16 would overflow: some models have activations beyond 65,504.
STATE_TYPE = torch.bfloat16
_HEADER_BYTES = 512


class TrainingSample(NamedTuple):
    """One conversation's tokens, with the target's hidden states."""

    tokens: torch.Tensor  # [length]
    states: torch.Tensor  # [length - 1, parts, width]: the last state, then each aux stream
    start: int  # tokens before this are the chat template's opening, which is always the same
    answer_start: int  # of the last answer


def most_bytes(length: int, parts: int, width: int) -> int:
    return _HEADER_BYTES + length * (8 + parts * width * STATE_TYPE.itemsize)


class Features:
    """A folder of `TrainingSample`s, by index."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._sizes = {int(path.stem): path.stat().st_size for path in folder.glob("*.safetensors")}

    def __contains__(self, index: int) -> bool:
        return index in self._sizes

    def indices(self) -> list[int]:
        return sorted(self._sizes)

    def total_bytes(self) -> int:
        return sum(self._sizes.values())

    def save(self, index: int, sample: TrainingSample) -> None:
        tokens, states, start, answer_start = sample
        tensors = {"tokens": tokens, "states": states.to(STATE_TYPE)}
        save_tensors(self._path(index), tensors, start=str(start), answer_start=str(answer_start))
        self._sizes[index] = self._path(index).stat().st_size

    def load(self, index: int) -> TrainingSample:
        tensors, metadata = load_tensors(self._path(index))
        starts = int(metadata["start"]), int(metadata["answer_start"])
        return TrainingSample(tensors["tokens"], tensors["states"], *starts)

    def tokens(self, index: int) -> torch.Tensor:
        return load_tensors(self._path(index), "tokens")[0]["tokens"]

    def drop(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._path(index).unlink()
            del self._sizes[index]

    def _path(self, index: int) -> Path:
        return self._folder / f"{index}.safetensors"
