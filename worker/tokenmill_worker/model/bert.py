"""The layers of BERT and RoBERTa on a CPU, which most embedders and rerankers have.

Only attention sees any padding. The embeddings and a classifier stay transformers' own.
"""

from typing import Any

from torch import Tensor, nn

from tokenmill_worker.kernels.onednn import ROW_MULTIPLE, PackedLinear

_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")


def is_plain_bert(network: Any) -> bool:
    config = network.config
    return (
        config.model_type in _TYPES
        and type(network).__module__.startswith("transformers.")
        and config.hidden_act == "gelu"
        and not config.is_decoder
    )


class _Layer:
    def __init__(self, layer: Any) -> None:
        attention = layer.attention.self
        self._num_heads = attention.num_attention_heads
        self._qkv = PackedLinear(attention.query, attention.key, attention.value)
        self._attention_output = PackedLinear(layer.attention.output.dense)
        self._attention_norm = layer.attention.output.LayerNorm
        self._up = PackedLinear(layer.intermediate.dense, activation="gelu")
        self._down = PackedLinear(layer.output.dense)
        self._norm = layer.output.LayerNorm

    def __call__(self, rows: Tensor, row_of: Tensor, place_of: Tensor, mask: Tensor) -> Tensor:
        padded = self._qkv(rows).index_select(0, row_of.view(-1))
        qkv = padded.view(*row_of.shape, 3, self._num_heads, -1).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], mask)
        attended = heads.transpose(1, 2).reshape(-1, rows.shape[1]).index_select(0, place_of)
        rows = self._attention_norm(self._attention_output(attended).add_(rows))
        output: Tensor = self._norm(self._down(self._up(rows)).add_(rows))
        return output


class Bert:
    """It is called as the network that it is made from, whose layers it uses up."""

    def __init__(self, network: Any) -> None:
        self.config, self.device = network.config, network.device
        base = network.base_model
        self._embeddings = base.embeddings
        self._layers = []
        while base.encoder.layer:  # one by one, so that the weights are never held twice
            self._layers.append(_Layer(base.encoder.layer.pop(0)))
        head = () if network is base else (base.pooler, network.classifier)
        self._head = nn.Sequential(*filter(None, head))

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> tuple[Tensor]:
        padded = self._embeddings(input_ids=input_ids, token_type_ids=token_type_ids)
        # Each real token has a row. A padding token is given the row before it, which is masked.
        row_of = attention_mask.view(-1).cumsum(0).view(input_ids.shape) - 1
        place_of = attention_mask.view(-1).nonzero()[:, 0]
        place_of = nn.functional.pad(place_of, (0, -len(place_of) % ROW_MULTIPLE))
        mask = attention_mask.float().log()[:, None, None]
        rows = padded.flatten(0, 1)[place_of]
        for layer in self._layers:
            rows = layer(rows, row_of, place_of, mask)
        return (self._head(rows[row_of]),)

    __call__ = forward
