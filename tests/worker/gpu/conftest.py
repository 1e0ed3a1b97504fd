"""`on_device` runs on a card, or in a process that has TRITON_INTERPRET=1 from its start."""

import os

import torch

if os.environ.get("TRITON_INTERPRET") != "1" and not torch.cuda.is_available():
    collect_ignore = ["on_device"]
