import json
import subprocess
import sys

import pytest

from tests.support.plugins import boost
from tokenmill.dry import dry
from tokenmill.errors import StartupError
from tokenmill.plugins import load_plugins

faulty = boost  # a second plugin of that name, for the clash below


def test_plugins_load_in_order_by_entry_point_or_attribute():
    loaded = load_plugins(["tests.support.plugins:boost", "dry", "dry"])
    assert list(loaded.items()) == [("boost", boost), ("dry", dry)]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["wet"], r"unknown logits processor 'wet' \(installed: .*dry"),
        (["tests.support.plugins:absent"], "cannot be loaded: AttributeError"),
        (["tests.support.plugins:create_boost"], "is not a tokenmill.plugins.Plugin"),
        (["tests.support.plugins:faulty", f"{__name__}:faulty"], "two logits processors"),
    ],
)
def test_a_bad_name_stops_the_process_with_its_cause(names, cause):
    with pytest.raises(StartupError, match=cause):
        load_plugins(names)


def test_checked_arguments_are_complete_json_that_checks_again(card):
    checked = dry.check({"multiplier": 1, "sequence_breakers": ["."]}, card)
    assert checked == json.loads(json.dumps(checked)) == dry.check(checked, card)
    assert checked == {
        "multiplier": 1.0,
        "base": 1.75,
        "allowed_length": 2,
        "window": 0,
        "sequence_breakers": ["."],
    }


@pytest.mark.parametrize(
    ("plugin", "arguments", "cause"),
    [
        (dry, {"multiplyer": 1}, "^multiplyer: Extra inputs"),
        (dry, {"base": "2"}, "^base: Input should be a valid number"),
        (dry, {"base": float("nan")}, "^base: Input should be a finite number"),
        (dry, {"sequence_breakers": [""]}, r"^sequence_breakers\.0: "),
        (dry, {"sequence_breakers": ["\ud800"]}, "Invalid JSON"),
        (dry, [], "should be an object"),
        (boost, {}, "^token_id: Field required"),
        (boost, {"token_id": 49_152}, "^token_id: is not in the vocabulary$"),
    ],
)
def test_bad_arguments_are_refused_with_their_cause(card, plugin, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        plugin.check(arguments, card)


def test_loading_a_plugin_does_not_import_its_torch_code():
    script = (
        "import sys, tokenmill.grammar, tokenmill.plugins as p; p.load_plugins(['dry']);"
        "print([name in sys.modules for name in ('tokenmill.dry', 'torch', 'transformers')])"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert output == "[True, False, False]\n"
