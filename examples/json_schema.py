"""Extracts a typed record from text. The server lets the model write only what fits the schema."""

import os
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field

BASE_URL = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1")
API_KEY = os.environ.get("OPENAI_API_KEY", "unused")

# The model is not shown the schema, so the prompt names the fields.
PROMPT = """Extract the customer, the grain and the number of sacks from this order, as JSON.

Maria ordered 12 sacks of rye."""


class Order(BaseModel):
    customer: str = Field(max_length=40)
    grain: Literal["wheat", "rye", "barley"]
    sacks: int = Field(ge=1, le=1000)


def main() -> None:
    client = OpenAI(base_url=BASE_URL, api_key=API_KEY)
    reply = client.chat.completions.parse(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": PROMPT}],
        temperature=0,
        response_format=Order,
    )
    print(repr(reply.choices[0].message.parsed))


if __name__ == "__main__":
    main()
