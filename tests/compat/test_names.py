"""Every released name imports from its old place, and takes its old arguments.

A names_<release>.json is written once, by tools/public_names.py on that release.
"""

import json
import subprocess
import sys
from itertools import groupby, takewhile
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import pytest

from tools.public_names import describe

SNAPSHOTS = sorted(Path(__file__).parent.glob("names_*.json"))
RELEASED = [entry for path in SNAPSHOTS for entry in json.loads(path.read_text()).items()]
BY_MODULE = [
    pytest.param(list(entries), id=module)
    for module, entries in groupby(RELEASED, lambda entry: entry[0].partition(":")[0])
]


def positional(words):
    return [word.partition("=")[0] for word in takewhile(lambda word: word[0] != "*", words)]


def breaks(old, new):
    """The ways in which a call that fitted the old parameters may not fit the new."""
    was, now = (dict(word.partition("=")[::2] for word in words) for words in (old, new))
    if positional(new)[: len(positional(old))] != positional(old):
        yield "the order of its arguments has changed"
    for name, default in was.items():
        if name not in now and name != "*":
            yield f"{name} has gone"
        elif default and (not now[name] or default not in (now[name], "...")):
            yield f"the default of {name} has changed"
    for name, default in now.items():
        if name not in was and not default and name[0] != "*":
            yield f"{name} is new, and required"


@pytest.mark.parametrize("entries", BY_MODULE)
def test_a_released_module_has_its_names_and_arguments(entries):
    if ".kernels.gpu." in entries[0][0]:
        pytest.importorskip("triton")
    found = {name: describe(resolve_name(name)) for name, _ in entries}
    faults = [(name, *breaks(old, found[name] or [])) for name, old in entries if old is not None]
    assert [fault for fault in faults if fault[1:]] == []


@pytest.mark.parametrize(
    ("new", "is_break"),
    [
        (["a", "b=1", "x=0", "*", "c", "d=0"], False),
        (["a", "b=1", "c=0"], False),
        (["b=1", "a", "*", "c"], True),
        (["a", "*", "b=1", "c"], True),
        (["a", "b=2", "*", "c"], True),
        (["a", "b", "*", "c"], True),
        (["a", "b=1"], True),
        (["a", "b=1", "*", "c", "d"], True),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(new, is_break):
    assert bool(list(breaks(["a", "b=1", "*", "c"], new))) == is_break


@pytest.mark.parametrize("module", ["tokenmill_api.wire", "tokenmill.broker.fleet"])
def test_an_unknown_name_is_still_an_error(module):
    with pytest.raises(ImportError, match="absent"):
        exec(f"from {module} import absent")


@pytest.mark.parametrize(
    ("module", "wanted"),
    [
        ("tokenmill_api.batches.agenda", {"Turn", "Agenda"}),
        ("tokenmill.broker.consumer", {"Reply", "Claim"}),
        ("tokenmill_api.dialects.base", {"Dialect", "Length", "Prepared", "Renderer", "Request"}),
    ],
)
def test_a_star_import_brings_the_old_names(module, wanted):
    exec(f"from {module} import *", found := {})
    assert wanted <= found.keys()


def test_a_patch_at_the_old_place_reaches_the_code():
    from tokenmill_api.prompting import tools

    with mock.patch("tokenmill_api.tools._TOOL_PROMPT", "Tools: {tools}"):
        [system, _] = tools.with_tool_prompt([{"role": "user"}], [], as_system_message=True)
    assert system["content"] == "Tools: " and "<tools>" in tools._TOOL_PROMPT


def test_undoing_a_patch_at_the_old_place_restores_the_name():
    from tokenmill_worker.engine import build

    before = build.choose_device
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("tokenmill_worker.assembly.choose_device", None)
        assert build.choose_device is None
    assert build.choose_device is before


def test_an_old_module_is_an_attribute_of_its_package():
    program = (
        "import tokenmill_api.app; tokenmill_api.auth.Keys; tokenmill_api.batches.ledger.Claim"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_product_loads_no_old_name():
    program = """
import sys, tokenmill_api.main, tokenmill_api.chores.main, tokenmill_worker.serving.service
print([name for name, module in sys.modules.items() if type(module).__name__ == "Moved"
       or name.startswith("tokenmill") and ".compat." in name or name == "torch"])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
