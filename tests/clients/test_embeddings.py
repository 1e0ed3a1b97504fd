"""The embeddings and rerank calls of LangChain and LiteLLM, with their default settings."""

import lzma
from hashlib import sha1

import litellm
import openai
import pytest
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings

from harness import EMBEDDER, RERANKER
from tests.clients.conftest import ROOT

TEXTS = ["A water mill grinds grain.", "Cats chase mice.", "水車小屋 🌾, <|endoftext|>\n", ""]


@pytest.fixture(autouse=True)
def cached_vocabulary(tmp_path, monkeypatch):
    """LangChain's tiktoken would download it. It checks a cached copy against its own hash."""
    address = b"https://openaipublic.blob.core.windows.net/encodings/cl100k_base.tiktoken"
    packed = ROOT / "api/tokenmill_api/prompting/cl100k_base.tiktoken.xz"
    (tmp_path / sha1(address).hexdigest()).write_bytes(lzma.decompress(packed.read_bytes()))
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))


@pytest.fixture(scope="module")
def url(places):
    return f"{places['retrieval']}/v1"


@pytest.fixture(scope="module")
def vectors(url):
    reply = openai.OpenAI(base_url=url).embeddings.create(model=EMBEDDER, input=TEXTS)
    return [pytest.approx(item.embedding, abs=1e-5) for item in reply.data]


@pytest.mark.parametrize("options", [{}, {"check_embedding_ctx_length": False}])
async def test_langchain_gets_the_vectors_of_its_texts(url, vectors, options):
    embeddings = OpenAIEmbeddings(model=EMBEDDER, base_url=url, **options)
    assert embeddings.embed_documents(TEXTS) == vectors
    assert await embeddings.aembed_query(TEXTS[1]) == vectors[1]
    store = InMemoryVectorStore.from_texts(TEXTS, embeddings)
    assert store.similarity_search("How is flour made?", k=1)[0].page_content == TEXTS[0]


def test_litellm_embeds_and_reranks(url, vectors):
    reply = litellm.embedding(model=f"openai/{EMBEDDER}", input=TEXTS, api_base=url)
    assert [item["embedding"] for item in reply.data] == vectors
    ranked = litellm.rerank(
        model=f"hosted_vllm/{RERANKER}", query="What do cats do?", documents=TEXTS[:3], api_base=url
    )
    assert [each["index"] for each in ranked.results][:1] == [1]
