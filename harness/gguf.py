"""Writes llama.cpp's GGUF file of a Llama with byte-level BPE, or of a BERT with WordPiece."""

import json
from collections.abc import Iterator
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

from tokenmill.catalog import ModelCard

# Where llama.cpp looks for the two layers of a BERT's classifier.
_BERT_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}


def write_gguf(card: ModelCard, path: Path) -> Path:
    config = card.config
    is_bert = config["model_type"] == "bert"
    writer = gguf.GGUFWriter(path, "bert" if is_bert else "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    # A BERT reads many tokens, and conda-forge's build is slow to convert 16-bit weights.
    writer.add_file_type(gguf.LlamaFileType.ALL_F32 if is_bert else gguf.LlamaFileType.MOSTLY_F16)
    (_describe_bert if is_bert else _describe_llama)(writer, card)
    for name, tensor in _bert_tensors(card) if is_bert else _llama_tensors(card):
        is_halved = tensor.dim() > 1 and not is_bert
        writer.add_tensor(name, tensor.to(torch.float16 if is_halved else torch.float32).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _describe_llama(writer: gguf.GGUFWriter, card: ModelCard) -> None:
    config, model = card.config, json.loads(card.tokenizer.definition)["model"]
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    _add_tokens(writer, card, sorted(model["vocab"], key=model["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in model["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _describe_bert(writer: gguf.GGUFWriter, card: ModelCard) -> None:
    """It states no pooling, which is left to the server's flags."""
    writer.add_layer_norm_eps(card.config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_token_type_count(card.config["type_vocab_size"])
    writer.add_tokenizer_model("bert")
    # llama.cpp marks the pieces that begin a word, and not those that go on with one.
    pieces = json.loads(card.tokenizer.definition)["model"]["vocab"]
    marked = (f"▁{piece}".removeprefix("▁##") for piece in sorted(pieces, key=pieces.get))
    _add_tokens(writer, card, list(marked))


def _add_tokens(writer: gguf.GGUFWriter, card: ModelCard, tokens: list[str]) -> None:
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for token_id in card.tokenizer.special_ids:
        kinds[token_id] = gguf.TokenType.CONTROL
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)


def _llama_tensors(card: ModelCard) -> Iterator[tuple[str, torch.Tensor]]:
    config = card.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in load_file(card.folder / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):
            # RoPE turns neighbours there, and here an element with its twin half a head further.
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).reshape(tensor.shape)
        yield names.get_name(name, (".weight",)) or name, tensor


def _bert_tensors(card: ModelCard) -> Iterator[tuple[str, torch.Tensor]]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, card.config["num_hidden_layers"])
    for name, tensor in load_file(card.folder / "model.safetensors").items():
        module, _, kind = name.removeprefix("bert.").rpartition(".")
        head = _BERT_HEAD.get(module) if card.task == "rerank" else None
        if known := head or names.get_name(module):
            yield f"{known}.{kind}", tensor
