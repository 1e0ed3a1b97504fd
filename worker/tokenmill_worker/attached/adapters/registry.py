"""Every adapter, by the name that `--engine` takes."""

from collections.abc import Mapping

from tokenmill_worker.attached.adapter import Adapter
from tokenmill_worker.attached.adapters.llama_cpp import LlamaCpp
from tokenmill_worker.attached.adapters.llama_cpp_pooling import LlamaCppPooling
from tokenmill_worker.attached.adapters.sglang import Sglang
from tokenmill_worker.attached.adapters.trtllm import TrtLlm
from tokenmill_worker.attached.adapters.vllm import Vllm
from tokenmill_worker.attached.adapters.vllm_pooling import VllmPooling
from tokenmill_worker.attached.pooling.adapter import PoolingAdapter

ADAPTERS: Mapping[str, type[Adapter]] = {
    "vllm": Vllm,
    "sglang": Sglang,
    "trtllm": TrtLlm,
    "llama.cpp": LlamaCpp,
}

POOLING_ADAPTERS: Mapping[str, type[PoolingAdapter]] = {
    "vllm": VllmPooling,
    "llama.cpp": LlamaCppPooling,
}
