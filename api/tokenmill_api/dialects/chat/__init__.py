"""/v1/chat/completions"""

from tokenmill_api.dialects.base import Dialect
from tokenmill_api.dialects.chat.renderer import ChatRenderer
from tokenmill_api.dialects.chat.schema import ChatRequest

DIALECT = Dialect("/v1/chat/completions", ChatRequest, ChatRenderer)
