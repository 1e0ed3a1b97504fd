"""/v1/responses"""

from tokenmill_api.dialects.base import Dialect
from tokenmill_api.dialects.responses.items import input_items
from tokenmill_api.dialects.responses.renderer import ResponseRenderer
from tokenmill_api.dialects.responses.schema import ResponseRequest

__all__ = ["DIALECT", "input_items"]

DIALECT = Dialect("/v1/responses", ResponseRequest, ResponseRenderer)
