"""Triton reads TRITON_INTERPRET on import, so the interpreted tests have a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_this_folders_tests_pass_under_the_interpreter():
    pytest.importorskip("triton")
    options = ["-q", "-p", "no:cacheprovider", "-k", "interpreted"]
    finished = subprocess.run(
        [sys.executable, "-m", "pytest", Path(__file__).parent, *options],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert " passed" in finished.stdout
