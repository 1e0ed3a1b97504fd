"""/v1/embeddings and /v1/rerank"""

from tokenmill_api.dialects.base import Dialect
from tokenmill_api.dialects.pooling.renderers import EmbeddingRenderer, RerankRenderer
from tokenmill_api.dialects.pooling.schemas import EmbeddingRequest, RerankRequest

EMBEDDINGS = Dialect("/v1/embeddings", EmbeddingRequest, EmbeddingRenderer)
RERANK = Dialect("/v1/rerank", RerankRequest, RerankRenderer)
