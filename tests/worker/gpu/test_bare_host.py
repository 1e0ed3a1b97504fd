"""The card's tests under the interpreter, in a Python that has only what `make gpu-check` needs."""

import inspect
import os
import subprocess
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from benchmarks.gpu.ready import NEEDED

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
ROOT = HERE.parents[2]


def with_requirements(names):
    found, waiting = {}, [(name, "") for name in names]
    while waiting:
        name, extra = wanted = waiting.pop()
        # Only transformers' command line uses typer, which would bring pydantic along.
        if wanted not in found and name != "typer":
            found[wanted] = package = distribution(name)
            for needed in map(Requirement, package.requires or []):
                if not needed.marker or needed.marker.evaluate({"extra": extra}):
                    waiting += [(needed.name, each) for each in ("", *needed.extras)]
    return found.values()


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    [site] = folder.glob("lib/*/site-packages")
    for package in with_requirements(NEEDED):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / name).is_symlink():
                (site / name).symlink_to(package.locate_file(name))

    def run(*arguments):
        paths = os.pathsep.join(str(ROOT / name) for name in (".", "shared", "worker"))
        variables = {"PYTHONPATH": paths, "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
        finished = subprocess.run(
            [folder / "bin/python", *arguments],
            env=os.environ | variables | {"HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
        )
        assert finished.returncode == 0, finished.stdout + finished.stderr
        return finished.stdout

    return run


def test_the_other_packages_are_hidden(bare_python):
    others = ["msgspec", "pydantic", "llguidance", "redis", "numba", "psutil", "hypothesis"]
    code = f"from importlib.util import find_spec; print(*filter(find_spec, {[*NEEDED, *others]}))"
    assert tuple(bare_python("-c", code).split()) == NEEDED


@pytest.mark.parametrize("name", sorted(path.name for path in HERE.glob("on_device/test_*.py")))
def test_the_cards_tests_pass_and_none_is_skipped(bare_python, name):
    options = "-q", "-p", "no:cacheprovider", f"--confcutdir={HERE}"
    summary = bare_python("-m", "pytest", *options, HERE / "on_device" / name).splitlines()[-1]
    assert " passed" in summary and "skipped" not in summary


def describe_records():
    from tokenmill.events import Ended, Token
    from tokenmill.jobs import Job, Status
    from tokenmill.params import SamplingParams

    params = SamplingParams(max_tokens=3, seed=1)
    records = [Job(id="a", prompts=[[1]], params=params), Ended(Status.COMPLETED)]
    return repr([params == SamplingParams(max_tokens=3, seed=1), Token.__match_args__, *records])


def test_records_without_msgspec_have_the_same_fields_and_defaults(bare_python):
    code = "from benchmarks.gpu.records import *; stand_in_for_msgspec()\n"
    code += inspect.getsource(describe_records) + "print(describe_records())"
    assert bare_python("-c", code).strip() == describe_records()
