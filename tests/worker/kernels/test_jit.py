import os
import shutil
import subprocess
import sys
from pathlib import Path

import tokenmill_worker

PROBE = """
from tokenmill_worker.kernels.cpu.jit import kernel
from tokenmill_worker.kernels.cpu.number import NUMBER

@kernel
def read():
    return NUMBER

print(read(), "cached" if read.stats.cache_hits else "compiled")
"""


def test_a_kernel_is_cached_until_a_file_that_it_imports_changes(tmp_path):
    package = Path(tokenmill_worker.__file__).parent
    copy = shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("__py*"))
    (tmp_path / "probe.py").write_text(PROBE)

    def run(number):
        (copy / "kernels/cpu/number.py").write_text(f"NUMBER = {number}\n")
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-B", tmp_path / "probe.py"]
        return subprocess.check_output(command, env=environment, text=True).strip()

    assert [run(1), run(1), run(2)] == ["1 compiled", "1 cached", "2 compiled"]
