"""The forms of the CPU kernels that are not this processor's best, each in its own process."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tokenmill_worker.kernels.cpu.processor import FORM, choose_form

HERE = Path(__file__).parent
TARGETS = {
    "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"},
    "portable": {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
}
COMPILE_TILES = """
import sys
from llvmlite import binding, ir
from tokenmill_worker.kernels.cpu import processor

triple, features = sys.argv[1:]
processor.FORM = processor.choose_form(triple, features)
from tokenmill_worker.kernels.cpu.tiles import MOST_PANELS, define_multiply

module = ir.Module()
module.triple = triple
for storage in ("float32", "float16", "bfloat16", "int8"):
    define_multiply(module, storage, MOST_PANELS).linkage = "external"
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
machine = binding.Target.from_triple(triple).create_target_machine(features=features, opt=3)
parsed = binding.parse_assembly(str(module))
parsed.verify()
passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
passes.getModulePassManager().run(parsed, passes)
print(machine.emit_assembly(parsed))
"""


def run_python(*arguments, environment=None):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | (environment or {}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("triple", "features", "name"),
    [
        ("x86_64-unknown-linux-gnu", "+avx2,+fma,+f16c,+avx512f,+avx512bw", "avx512"),
        ("x86_64-unknown-linux-gnu", "+avx2,+fma,+f16c,-avx512f,-avx512bw", "avx2"),
        ("x86_64-apple-darwin", "+avx,-avx2,-fma", "portable"),
        ("arm64-apple-darwin", "", "neon"),
        ("riscv64-unknown-linux-gnu", "", "portable"),
    ],
)
def test_the_form_follows_the_processor(triple, features, name):
    assert choose_form(triple, features).name == name


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 forms")
@pytest.mark.parametrize("form", TARGETS)
def test_a_lesser_form_matches_the_twins_and_is_invariant(form):
    if FORM.name in (form, "portable"):
        pytest.skip("the other tests run this form, or the processor cannot")
    which = "from tokenmill_worker.kernels.cpu.processor import FORM; print(FORM.name)"
    assert run_python("-c", which, environment=TARGETS[form]).strip() == form
    files = [HERE / f"test_{name}.py" for name in ("vectors", "forward", "invariance")]
    options = ["-q", "-p", "no:cacheprovider", "-k", "not real_model"]
    run_python("-m", "pytest", *options, *files, environment=TARGETS[form])


def test_the_tiles_compile_to_neon():
    assembly = run_python("-c", COMPILE_TILES, "aarch64-unknown-linux-gnu", "")
    for instruction in ("fmla", "fcvtl", "smull", "prfm"):
        assert instruction in assembly


def test_the_tiles_compile_to_avx512_with_vnni():
    features = "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vnni"
    assembly = run_python("-c", COMPILE_TILES, "x86_64-unknown-linux-gnu", features)
    for instruction in ("vfmadd", "vcvtph2ps", "vpdpwssd"):
        assert re.search(rf"{instruction}.*%zmm", assembly)
