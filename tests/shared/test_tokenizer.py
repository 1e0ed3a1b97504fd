import pickle

import pytest
import tokenizers
from tokenizers import decoders

from tokenmill.tokenizer import Tokenizer


def sentencepiece_definition():
    """With a gap in its ids."""
    vocabulary = {"a": 0, "▁,": 1, "▁🙂": 2, "<0xE9>": 5}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return backend.to_str()


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_a_compact_copy_has_every_token_s_bytes_and_parses_only_to_encode(card, monkeypatch, kind):
    definition = card.tokenizer.definition if kind == "byte-level" else sentencepiece_definition()
    whole, compact = Tokenizer(definition), Tokenizer(definition)
    compact.compact()
    compact = pickle.loads(pickle.dumps(compact))
    token_ids = range(card.vocab_size + 3)

    with monkeypatch.context() as patches:
        patches.delattr(tokenizers, "Tokenizer")
        assert list(map(compact.token_bytes, token_ids)) == list(map(whole.token_bytes, token_ids))
        assert (compact.definition, compact.special_ids) == (definition, whole.special_ids)
    assert len(pickle.dumps(compact)) < len(pickle.dumps(whole)) / 2

    text = "a<|im_end|> 🙂"
    encoded = whole.encode(text, add_special_tokens=False)
    assert compact.encode(text, add_special_tokens=False) == encoded
    assert compact.added_tokens_in(text) == whole.added_tokens_in(text)
