"""/v1/completions"""

from tokenmill_api.dialects.base import Dialect
from tokenmill_api.dialects.completions.renderer import CompletionRenderer
from tokenmill_api.dialects.completions.schema import CompletionRequest

DIALECT = Dialect("/v1/completions", CompletionRequest, CompletionRenderer)
