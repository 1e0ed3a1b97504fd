import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PACKAGES = ["shared/tokenmill", "api/tokenmill_api", "worker/tokenmill_worker", "ops/tokenmill_ops"]


def test_the_sdist_and_the_wheel_built_from_it_hold_every_source_file(tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        in_sdist = {name.partition("/")[2] for name in sdist.getnames()}
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        in_wheel = {name for name in wheel.namelist() if ".dist-info/" not in name}

    sources = {
        path.relative_to(ROOT).as_posix()
        for package in PACKAGES
        for pattern in ("*.py", "*.lua", "py.typed")
        for path in (ROOT / package).rglob(pattern)
    }
    assert any(source.endswith(".lua") for source in sources)
    assert sources | {"Makefile", "constraints.txt"} <= in_sdist
    assert {source.partition("/")[2] for source in sources} <= in_wheel
    assert {name.partition("/")[0] for name in in_wheel} == {Path(each).name for each in PACKAGES}


def test_every_dependency_is_pinned_within_its_range():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pinned = [Requirement(line) for line in lines if not line.startswith("#")]
    pins = {canonicalize_name(pin.name): str(pin.specifier).removeprefix("==") for pin in pinned}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    for requirement in (Requirement(line) for group in groups for line in group):
        if requirement.name != project["name"]:
            version = pins.get(canonicalize_name(requirement.name))
            assert version and version in requirement.specifier, f"{requirement}: run `make pins`"
    assert not any("+" in version for version in pins.values())
