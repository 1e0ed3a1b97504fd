"""Writes a Llama checkpoint with a byte-level BPE tokenizer as the GGUF file of llama.cpp."""

import json
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

from tokenmill.catalog import ModelCard


def write_gguf(card: ModelCard, path: Path) -> Path:
    config = card.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(card.context_length)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    _add_tokenizer(writer, card)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in load_file(card.folder / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):
            # RoPE turns neighbours there, and here an element with its twin half a head further.
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).reshape(tensor.shape)
        tensor = tensor.to(torch.float16 if tensor.dim() > 1 else torch.float32)
        writer.add_tensor(names.get_name(name, (".weight",)) or name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer: gguf.GGUFWriter, card: ModelCard) -> None:
    model = json.loads(card.tokenizer.definition)["model"]
    kinds = [gguf.TokenType.NORMAL] * len(model["vocab"])
    for token_id in card.tokenizer.special_ids:
        kinds[token_id] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(model["vocab"], key=model["vocab"].get))
    writer.add_token_types(kinds)
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in model["merges"]])
    writer.add_bos_token_id(card.config["bos_token_id"])
    writer.add_eos_token_id(card.config["eos_token_id"])
    writer.add_add_bos_token(False)
