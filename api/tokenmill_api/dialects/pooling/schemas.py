"""The bodies of an embedding request and of a rerank request."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tokenmill.errors import RequestError
from tokenmill.pooler import Task
from tokenmill_api.dialects.base import Body
from tokenmill_api.dialects.generation import Delivery, Prompts
from tokenmill_api.dialects.inputs import Inputs
from tokenmill_api.dialects.pooling.renderers import EmbeddingView, RerankView
from tokenmill_api.dialects.rendering import VIEW_VERSION
from tokenmill_api.dialects.validation import LABEL, Count, Fields, Hint, Items, Refusal
from tokenmill_api.limits import MAX_PROMPTS
from tokenmill_api.prompting.served import ServedModel

_FEW = Field(max_length=MAX_PROMPTS)
_AS_ITS_FILES_SAY = "the model's own files say how its output is made"


class _PoolingRequest(Body):
    model: str | None = None
    truncate: bool = False
    """Keep the start of an input that is too long, in place of a 400."""
    truncate_prompt_tokens: int | None = None
    """Keep this many of each input's first tokens. -1 is the same as `truncate`."""
    prompt_name: str | None = None
    """One of the checkpoint's prompts, such as `query`, to go before the text."""

    hints: ClassVar[Mapping[str, Hint]] = {
        **dict.fromkeys(("user", "request_id"), LABEL),
        "priority": Hint("the way a request is submitted sets its lane", (0,)),
        "input_type": Hint("use 'prompt_name', or put the model's prefix in the text"),
    }
    refusals: ClassVar[Mapping[str, Refusal]] = {
        "stream": Refusal("the reply comes whole", (False,)),
        "truncation_side": Refusal("an input is cut at its end", ("right",)),
        "use_activation": Refusal(_AS_ITS_FILES_SAY, (True,)),
    }

    def delivery(self) -> Delivery:
        return Delivery(model=self.model)

    @property
    def _truncate_to(self) -> int | None:
        stated = self.truncate_prompt_tokens
        return -1 if stated is None and self.truncate else stated


class EmbeddingRequest(_PoolingRequest):
    task: ClassVar[Task] = "embed"

    input: str | Items[int] | Annotated[Items[str], _FEW] | Annotated[Items[Items[int]], _FEW]
    """Text or token ids, or a list of either."""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    """Keep this many of each vector's first values."""
    add_special_tokens: bool | None = None
    """On for text unless stated. Stating it says that token ids are the model's own."""

    refusals: ClassVar[Mapping[str, Refusal]] = {
        **_PoolingRequest.refusals,
        "normalize": Refusal(_AS_ITS_FILES_SAY),
        "embed_dtype": Refusal("vectors are float32", ("float32",)),
        "endianness": Refusal("vectors are little-endian", ("native", "little")),
        "messages": Refusal("use 'input'"),
    }

    def translate(self, model: ServedModel, history: Sequence[dict[str, Any]]) -> Inputs:
        texts: Any = self.input
        special = self.add_special_tokens
        if isinstance(texts, str):
            texts = [texts]
        elif not texts or type(texts[0]) is int:  # LangChain never sends one bare list of ids
            texts, special = [texts], special is not False
        if [] in texts:
            raise RequestError("'input' is an empty list, or holds one.", param="input")
        return Inputs(
            texts=Prompts("input", texts),
            view=EmbeddingView(version=VIEW_VERSION, is_base64=self.encoding_format == "base64"),
            dimensions=self.dimensions,
            prompt_name=self.prompt_name,
            add_special_tokens=special,
            truncate_to=self._truncate_to,
        )


class Document(Fields):
    text: str


class RerankRequest(_PoolingRequest):
    task: ClassVar[Task] = "rerank"

    query: str
    documents: Annotated[Items[str | Document], _FEW, Field(min_length=1)]
    top_n: Count = 0
    """How many of the best to return. 0 is all."""
    return_documents: bool = False
    max_tokens_per_doc: Count = 0
    """Keep this many of each document's first tokens. It implies `truncate`."""

    refusals: ClassVar[Mapping[str, Refusal]] = {
        **_PoolingRequest.refusals,
        "rank_fields": Refusal("a document is its 'text'", (["text"],)),
        "max_chunks_per_doc": Refusal("a document is never split", (1,)),
    }

    def translate(self, model: ServedModel, history: Sequence[dict[str, Any]]) -> Inputs:
        texts = [each if isinstance(each, str) else each.text for each in self.documents]
        is_cut = self._truncate_to is None and self.max_tokens_per_doc
        return Inputs(
            texts=Prompts("documents", texts),
            query=self.query,
            view=RerankView(
                version=VIEW_VERSION,
                top_n=self.top_n,
                documents=texts if self.return_documents else [],
            ),
            prompt_name=self.prompt_name,
            truncate_to=-1 if is_cut else self._truncate_to,
            max_text_tokens=self.max_tokens_per_doc or None,
        )
