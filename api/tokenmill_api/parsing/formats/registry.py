"""Every format, by name."""

import re
from collections.abc import Mapping

from tokenmill_api.parsing.formats import deepseek, minimax, mistral
from tokenmill_api.parsing.formats.base import Format
from tokenmill_api.parsing.formats.gemma4 import GEMMA4
from tokenmill_api.parsing.formats.glm import GLM
from tokenmill_api.parsing.formats.granite import GRANITE3
from tokenmill_api.parsing.formats.harmony import HARMONY
from tokenmill_api.parsing.formats.hermes import HERMES
from tokenmill_api.parsing.formats.kimi_k2 import KIMI_K2
from tokenmill_api.parsing.formats.llama3 import LLAMA3
from tokenmill_api.parsing.formats.phi4_mini import PHI4_MINI
from tokenmill_api.parsing.formats.qwen3_coder import QWEN3_CODER

# A template gets the first whose sign it has, so a format stands before those with a wider sign.
_IN_ORDER = (
    HARMONY,
    GEMMA4,
    KIMI_K2,
    deepseek.DEEPSEEK_V4_1,
    deepseek.DEEPSEEK_V3_2,
    deepseek.DEEPSEEK_V4,
    deepseek.DEEPSEEK_V3,
    deepseek.DEEPSEEK_V3_1,
    minimax.MINIMAX_M1,
    minimax.MINIMAX_M2,
    minimax.MINIMAX_M3,
    mistral.MISTRAL,
    mistral.MISTRAL_NEMO,
    GRANITE3,
    PHI4_MINI,
    QWEN3_CODER,
    GLM,
    HERMES,
    LLAMA3,
)
FORMATS: Mapping[str, Format] = {each.name: each for each in _IN_ORDER}


def format_of(template_source: str) -> Format | None:
    return next((each for each in _IN_ORDER if re.search(each.sign, template_source)), None)
