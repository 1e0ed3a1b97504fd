"""What the kernels' compiled code shows, for cards that need not be here."""

import re
import subprocess

import pytest

triton = pytest.importorskip("triton")
compilation = pytest.importorskip("tokenmill_worker.kernels.gpu.compilation")
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_90"])]


@pytest.fixture
def spilled_bytes(tmp_path):
    def measure(compiled):
        (cubin := tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])

    return measure


def attention_sources(target):
    sources = compilation.all_sources(target)["attention"]
    return [source for source in sources if source.kernel.__name__ == "attend_tiles"]


def test_every_kernel_fits_the_cards_registers_and_shared_memory(target, spilled_bytes):
    for sources in compilation.all_sources(target).values():
        for source in sources:
            compiled = compilation.compile_source(target, source)
            assert compiled.metadata.shared <= compilation.SHARED_KIB[target] * 1024, source
            assert spilled_bytes(compiled) == 0, source


@pytest.mark.parametrize("vocab_size", [50_257, 151_936, 262_144])
def test_the_sampler_does_not_spill_at_other_vocabularies(target, vocab_size, spilled_bytes):
    for source in compilation.kernel_sources(vocab_size):
        assert spilled_bytes(compilation.compile_source(target, source)) == 0


def test_attention_loads_the_next_keys_and_values_while_it_computes(target):
    sources = attention_sources(target)
    assert len(sources) == 6
    for source in sources:
        compiled, sizes = compilation.compile_source(target, source), source.constexprs
        buffer = rf"local_alloc : \(\) -> !ttg.memdesc<(\d+)x{sizes['KEYS']}x{sizes['WIDTH']}xb?f16"
        of_keys, of_values = map(int, re.findall(buffer, compiled.asm["ttgir"]))
        assert min(of_keys, of_values) >= 2
        assert "cp.async.cg" in compiled.asm["ptx"]


def test_launches_are_chained_only_where_the_card_can(target):
    compiled = compilation.compile_source(target, attention_sources(target)[0])
    assert ("griddepcontrol.wait" in compiled.asm["ptx"]) == (target == "sm_90")
