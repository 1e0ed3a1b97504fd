"""Triton without a card. It reads TRITON_INTERPRET on import, so each test has a new process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

COMPILE = """
import sys
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from tokenmill_worker.kernels.gpu.sampling.backend import kernel_sources

for source in kernel_sources():
    compiled = triton.compile(
        ASTSource(source.kernel, source.signature, source.constexprs, source.attrs),
        target=GPUTarget("cuda", int(sys.argv[1]), 32),
        options={"num_warps": source.num_warps},
    )
    print(compiled.name, compiled.asm["cubin"][1:4].decode())
"""


def run_python(*arguments, interpret):
    environment = os.environ | {"TRITON_INTERPRET": interpret}
    finished = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def test_this_folders_tests_pass_under_the_interpreter():
    options = ["-q", "-p", "no:cacheprovider", "-k", "interpreted"]
    assert " passed" in run_python("-m", "pytest", Path(__file__).parent, *options, interpret="1")


@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_kernel_compiles(capability):
    lines = run_python("-c", COMPILE, capability, interpret="0").splitlines()
    assert lines == ["update_slots ELF", "edit_logits ELF", "draw_tokens ELF"]
