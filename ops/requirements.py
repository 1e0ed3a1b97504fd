"""Prints what one target of ops/Dockerfile installs: `python ops/requirements.py api`.

tokenmill is one distribution, and pip cannot leave out some of its dependencies. So an image
installs this list, and then the wheel with --no-deps. Versions come from constraints.txt.
"""

import re
import sys
import tomllib
from pathlib import Path

EXTRAS = {
    "api": ["s3", "tracing"],
    "worker": ["tracing"],
    "gpu-worker": ["gpu", "tracing"],
}
_WORKERS_ONLY = re.compile(r"(numba|torch|transformers|triton)(?![\w.-])")


def requirements_for(target: str) -> list[str]:
    pyproject = Path(__file__).parents[1] / "pyproject.toml"
    project = tomllib.loads(pyproject.read_text(encoding="utf-8"))["project"]
    extras = (line for extra in EXTRAS[target] for line in project["optional-dependencies"][extra])
    lines = [*project["dependencies"], *extras]
    return [line for line in lines if target != "api" or not _WORKERS_ONLY.match(line)]


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in EXTRAS:
        sys.exit(f"usage: {sys.argv[0]} {'|'.join(EXTRAS)}")
    print(*requirements_for(sys.argv[1]), sep="\n")
