"""Reads the token ids of OpenAI's embedding models, which LangChain sends in place of text.

cl100k_base.tiktoken.xz is their vocabulary, which tiktoken would otherwise download. It is
compressed and else unchanged: copyright 2022 OpenAI and Shantanu Jain, under the MIT licence.
"""

import lzma
from base64 import b64decode
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

import tiktoken

_VOCABULARY = files("tokenmill_api.prompting") / "cl100k_base.tiktoken.xz"
_WORDS = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
# LangChain cuts a long text anywhere, so the end of a piece proves nothing, nor the next's start.
_COMPARED_IDS, _READ_IDS = 64, 128


def text_of(token_ids: list[int]) -> str | None:
    """None if any of them is outside the vocabulary."""
    encoding = _encoding()
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < encoding.n_vocab:
        return None
    return encoding.decode(token_ids)


def first_misfit(inputs: Sequence[list[int]]) -> int | None:
    """The index of one that OpenAI's tokenizer would not give for its text.

    About half of another tokenizer's sentences are such.
    """
    longest = max(map(len, inputs))
    for index, token_ids in enumerate(inputs):
        may_continue = index and len(inputs[index - 1]) == longest > _COMPARED_IDS
        if not (may_continue or _is_spelling(token_ids)):
            return index
    return None


def _is_spelling(token_ids: list[int]) -> bool:
    text = text_of(token_ids[:_READ_IDS])
    again = [] if text is None else _encoding().encode_ordinary(text)
    return again[:_COMPARED_IDS] == token_ids[:_COMPARED_IDS]


@cache
def _encoding() -> tiktoken.Encoding:
    lines = map(bytes.split, lzma.decompress(_VOCABULARY.read_bytes()).splitlines())
    ranks = {b64decode(token): int(rank) for token, rank in lines}
    return tiktoken.Encoding(
        "cl100k_base", pat_str=_WORDS, mergeable_ranks=ranks, special_tokens={}
    )
