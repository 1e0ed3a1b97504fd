"""Every adapter, by the name that `--engine` takes."""

from collections.abc import Mapping

from tokenmill_worker.attached.adapter import Adapter
from tokenmill_worker.attached.adapters.llama_cpp import LlamaCpp
from tokenmill_worker.attached.adapters.vllm import Vllm

ADAPTERS: Mapping[str, type[Adapter]] = {"vllm": Vllm, "llama.cpp": LlamaCpp}
