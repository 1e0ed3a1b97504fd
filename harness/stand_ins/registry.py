"""Every stand-in, by the name that `--engine` takes."""

from collections.abc import Mapping

from harness.stand_ins.server import StandIn
from harness.stand_ins.sglang import SglangStandIn
from harness.stand_ins.trtllm import TrtLlmStandIn
from harness.stand_ins.vllm import VllmStandIn

STAND_INS: Mapping[str, type[StandIn]] = {
    "vllm": VllmStandIn,
    "sglang": SglangStandIn,
    "trtllm": TrtLlmStandIn,
}
