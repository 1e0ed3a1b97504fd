"""Text to token ids and token ids to bytes, without transformers."""

import json
import re
import zlib
from array import array
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, definition: str) -> None:
        """`definition` is the text of a tokenizer.json."""
        self._bytes: dict[int, bytes] = {}
        self._table = b""  # after `compact`, the bytes of all tokens, and where each one starts
        self._starts = array("I")
        self.definition = definition
        self._added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(id_ for id_, token in self._added.items() if token.special)

    @property
    def definition(self) -> str:
        return (zlib.decompress(self._definition) if self._starts else self._definition).decode()

    @definition.setter
    def definition(self, text: str) -> None:
        # One emoji among the tokens would make a `str` take four bytes for every character.
        self._definition = zlib.compress(text.encode(), level=1) if self._starts else text.encode()

    def compact(self) -> None:
        """Keeps what `token_bytes` needs, and frees the rest until another method is called.

        That call parses the definition again, and holds the GIL meanwhile. Call this before the
        tokenizer is shared between threads.
        """
        size = max(self._backend.get_vocab().values(), default=0) + 1
        pieces = list(map(self._find_bytes, range(size)))
        definition, self._table = self.definition, b"".join(pieces)
        self._starts = array("I", accumulate(map(len, pieces), initial=0))
        self.definition = definition
        del self._backend

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Only the batch form releases the GIL, which a long prompt would otherwise hold.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def template(self, *, is_pair: bool) -> list[tuple[int, int | None, int]]:
        """For a sample of one text or two: each token's id, which text it is of, and its type."""
        encoding = self._backend.encode("a", "a" if is_pair else None)
        return list(zip(encoding.ids, encoding.sequence_ids, encoding.type_ids, strict=True))

    def decode(self, token_ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """The inverse of `encode`, for text that starts at the first of these tokens."""
        [text] = self._backend.decode_batch([list(token_ids)], skip_special_tokens)
        return str(text)

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def added_tokens_in(self, text: str) -> dict[str, int]:
        """The tokens of a text that are never split or merged, special or not, by spelling."""
        token_ids = self.encode(text, add_special_tokens=False)
        return {self._added[id_].content: id_ for id_ in token_ids if id_ in self._added}

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to running text. It may be part of a character.

        Empty for the ids that pad a model's vocabulary beyond the tokenizer's.
        """
        if starts := self._starts:
            is_known = token_id + 1 < len(starts)
            return self._table[starts[token_id] : starts[token_id + 1]] if is_known else b""
        known = self._bytes.get(token_id)
        if known is None:
            known = self._bytes[token_id] = self._find_bytes(token_id)
        return known

    def id_of(self, data: bytes) -> int | None:
        """The token that adds just these bytes, which are part of a character."""
        if "ByteLevel" in self._decoders:
            return self.token_id("".join(self._byte_letters[byte] for byte in data))
        return self.token_id(f"<0x{data.hex().upper()}>")

    def _find_bytes(self, token_id: int) -> bytes:
        if token_id in self._added:
            return str(self._added[token_id].content).encode()
        piece: str | None = self._backend.id_to_token(token_id)
        if piece is None:
            return b""
        if "ByteLevel" in self._decoders:
            return b"".join(self._byte_alphabet.get(char) or char.encode() for char in piece)
        if "ByteFallback" in self._decoders and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        # Decoders strip the space that starts a text, so the token is read behind another.
        anchor, anchor_text = self._anchor
        text: str = self._backend.decode([*anchor, token_id], skip_special_tokens=False)
        return text.removeprefix(anchor_text).encode()

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self.definition)
        backend.no_truncation()
        backend.no_padding()
        return backend

    @cached_property
    def _anchor(self) -> tuple[list[int], str]:
        token_ids = self.encode("a", add_special_tokens=False)
        return token_ids, self.decode(token_ids)

    @cached_property
    def _decoders(self) -> frozenset[str]:
        if self._backend.decoder is None:
            return frozenset()
        decoder = json.loads(self._backend.decoder.__getstate__())
        return frozenset(step["type"] for step in decoder.get("decoders", [decoder]))

    @cached_property
    def _byte_alphabet(self) -> dict[str, bytes]:
        """Byte-level BPE writes visible bytes as themselves and the rest from U+0100 upwards."""
        visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
        hidden = [byte for byte in range(256) if byte not in visible]
        alphabet = {chr(byte): bytes([byte]) for byte in visible}
        return alphabet | {chr(0x100 + i): bytes([byte]) for i, byte in enumerate(hidden)}

    @cached_property
    def _byte_letters(self) -> dict[int, str]:
        return {byte[0]: char for char, byte in self._byte_alphabet.items()}
