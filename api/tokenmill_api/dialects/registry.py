"""The generation endpoints, by URL."""

from collections.abc import Mapping
from types import MappingProxyType

from tokenmill_api.dialects import chat, completions, responses
from tokenmill_api.dialects.base import Dialect

DIALECTS: Mapping[str, Dialect] = MappingProxyType(
    {dialect.url: dialect for dialect in (chat.DIALECT, completions.DIALECT, responses.DIALECT)}
)
