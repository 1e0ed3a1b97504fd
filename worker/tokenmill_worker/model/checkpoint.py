"""Reads tensors from a folder of safetensors files."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from tokenmill.errors import StartupError

_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_DIGEST_RUNS = 4
_DIGEST_RUN_BYTES = 256


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths = {name: path for path in _shards(folder) for name in _open(path).offset_keys()}

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """A view of the file. Each has its own mapping, so its pages leave memory with it."""
        if name not in self._paths:
            raise StartupError(f"the checkpoint in {self._folder} has no tensor {name!r}")
        tensor: torch.Tensor = _open(self._paths[name]).get_tensor(name)
        if tensor.dtype not in _FLOAT_TYPES:
            raise StartupError(
                f"tensor {name!r} is {tensor.dtype}: only bfloat16, float16 and float32 are read"
            )
        if tensor.shape != shape:
            raise StartupError(
                f"tensor {name!r} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        return tensor


def weights_digest(folder: Path) -> str:
    """16 hex digits from each tensor's name, shape and a sample of its bytes, however sharded."""
    digests = {}
    for path in _shards(folder):
        shard = _open(path)
        for name in shard.offset_keys():
            digests[name] = _tensor_digest(shard.get_tensor(name))
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:16]


def _tensor_digest(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    content = tensor.reshape(-1).view(torch.uint8).numpy()
    last_start = max(len(content) - _DIGEST_RUN_BYTES, 0)
    for run in range(_DIGEST_RUNS):
        start = last_start * run // (_DIGEST_RUNS - 1)
        digest.update(content[start : start + _DIGEST_RUN_BYTES].tobytes())
    return digest.hexdigest()


def _shards(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").is_file():
        return [single]
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        raise StartupError(f"{folder} has neither {single.name} nor {index.name}")
    try:
        return sorted({folder / n for n in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{index} is not a valid index of shards: {error!r}") from error


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise StartupError(f"{path} cannot be read as safetensors: {error}") from error
