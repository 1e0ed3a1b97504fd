"""/v1/responses"""

from tokenmill_api.dialects.base import Counting, Dialect
from tokenmill_api.dialects.responses.ids import response_of
from tokenmill_api.dialects.responses.items import input_items
from tokenmill_api.dialects.responses.renderer import ResponseRenderer, error_frame
from tokenmill_api.dialects.responses.schema import ResponseRequest
from tokenmill_api.dialects.responses.storing import compact, place_of
from tokenmill_api.dialects.responses.view import Place

__all__ = ["DIALECT", "Place", "compact", "input_items", "place_of", "response_of"]

DIALECT = Dialect(
    "/v1/responses",
    ResponseRequest,
    ResponseRenderer,
    error_frame=error_frame,
    counting=Counting(
        "/v1/responses/input_tokens", ResponseRequest, {"object": "response.input_tokens"}
    ),
)
