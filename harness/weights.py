"""Other weights for the same model, as a fine-tune has them."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from tokenmill.catalog import ModelCard

_TUNED_TENSOR = "model.norm.weight"


def copy_model(card: ModelCard, folder: Path, **config: object) -> Path:
    """Links to the model's files, with `config` changed in its config.json."""
    folder.mkdir()
    for path in card.folder.iterdir():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path)
    (folder / "config.json").write_text(json.dumps(card.config | config))
    return folder


def fine_tune(card: ModelCard, folder: Path, seed: int) -> Path:
    """Only one tensor is written, to a shard that is read last and so replaces the original."""
    original = (copy_model(card, folder) / "model.safetensors").rename(folder / "1.safetensors")
    shard = safe_open(original, framework="pt")
    tensor = shard.get_tensor(_TUNED_TENSOR)
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed))
    tuned = (tensor * (1 + noise / 4)).to(tensor.dtype)
    save_file({_TUNED_TENSOR: tuned}, folder / "2.safetensors")
    shards = dict.fromkeys(shard.offset_keys(), original.name) | {_TUNED_TENSOR: "2.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return folder
