"""Finds the passage that answers a question: embeddings make a shortlist, and a reranker picks.

The server needs both models:

    tokenmill serve --model sentence-transformers/all-MiniLM-L6-v2 \\
                    --model cross-encoder/ms-marco-MiniLM-L6-v2
"""

import os

from openai import OpenAI

BASE_URL = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1")
API_KEY = os.environ.get("OPENAI_API_KEY", "unused")
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

QUESTION = "What turns the stones of a water mill?"
PASSAGES = [
    "Millstones were cut from sandstone, and had to be dressed every few weeks.",
    "Rye bread is darker and denser than bread made from wheat.",
    "In a water mill, the river drives a wheel, whose gears turn the upper stone.",
    "A windmill's cap can be turned so that its sails face the wind.",
    "Barn cats kept the mice away from the grain.",
]


def main() -> None:
    client = OpenAI(base_url=BASE_URL, api_key=API_KEY)
    reply = client.embeddings.create(model=EMBEDDER, input=[QUESTION, *PASSAGES])
    question, *vectors = (item.embedding for item in reply.data)

    # This model's vectors have length 1, so a dot product is the cosine.
    cosines = [sum(a * b for a, b in zip(question, each, strict=True)) for each in vectors]
    shortlist = [text for _, text in sorted(zip(cosines, PASSAGES, strict=True), reverse=True)[:3]]

    body = {"model": RERANKER, "query": QUESTION, "documents": shortlist, "top_n": 1}
    [best] = client.post("/rerank", body=body, cast_to=object)["results"]
    print(shortlist[best["index"]])


if __name__ == "__main__":
    main()
