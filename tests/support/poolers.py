"""Models that embed or rerank: the real ones, and tiny ones that sentence-transformers saves."""

import random
from functools import cache

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tokenmill.catalog import open_model
from tokenmill_api.prompting.served import ServedModel

E5 = "intfloat/e5-small-v2"
TEXTS = [
    "A water mill grinds grain between two stones.",
    "query: how do mills work?",
    "",
    "  Leading and trailing space \n",
    "Ünïcödé, 水車小屋 and 🌾 stay text. [SEP] <b>So does this</b>",
    "The river rose in the winter of 1908, and took the wheel with it. " * 12,
    "Rye",
]

_WORDS = "the old mill by a river ground wheat and rye for seven villages until one winter"
_SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIZES |= {"intermediate_size": 40, "max_position_embeddings": 66, "initializer_range": 0.3}
_ENCODER = {"single": "<s> $A </s>", "pair": "<s> $A </s> $B:1 </s>:1"}
_TEMPLATES = {
    "roberta": {"single": "<s> $A </s>", "pair": "<s> $A </s> </s> $B </s>"},
    "qwen3": {"single": "$A </s>", "pair": "$A $B </s>"},
    "t5": {"single": "$A </s>", "pair": "$A </s> $B </s>"},
}
_OPTIONS = {
    "roberta": {"type_vocab_size": 1},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 12},
    "t5": {"d_kv": 12, "d_ff": 40},
    "distilbert": {"hidden_dim": 40},
    "modernbert": {"cls_token_id": 0, "sep_token_id": 2, "local_attention": 8},
}


def sentences(count, longest=12, seed=0):
    """No two are equal."""
    draw = random.Random(seed)
    words = (draw.choices(_WORDS.split(), k=draw.randint(1, longest)) for _ in range(count))
    return [" ".join([str(number), *each]) for number, each in enumerate(words)]


@cache
def served(name):
    return ServedModel(open_model(name), {})


def vectors_in(reply):
    assert [item["index"] for item in reply["data"]] == list(range(len(reply["data"])))
    return np.array([item["embedding"] for item in reply["data"]])


def scores_in(reply):
    return [it["relevance_score"] for it in sorted(reply["results"], key=lambda it: it["index"])]


def save_network(folder, family, auto=transformers.AutoModel, **options):
    """With random weights, and bytes for tokens."""
    specials = ["<s>", "<pad>", "</s>"]
    alphabet = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        **_TEMPLATES.get(family, _ENCODER), special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (family in ("bert", "electra"))]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        **dict(zip(("bos_token", "pad_token", "eos_token"), specials, strict=True)),
        model_max_length=64,
        model_input_names=names,
    ).save_pretrained(folder)
    ids = {"vocab_size": len(alphabet), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    options = _SIZES | ids | _OPTIONS.get(family, {}) | options
    torch.manual_seed(0)
    network = auto.from_config(transformers.AutoConfig.for_model(family, **options))
    for name, weight in network.named_parameters():  # which start as all 0 or all 1
        if weight.dim() == 1 and "classifier" not in name:
            weight.data += torch.randn_like(weight) / 4
    network.save_pretrained(folder)
    return str(folder)
