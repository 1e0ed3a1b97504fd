"""How the flags of `serve` reach its processes."""

import json
import os
import sys
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.waiting import wait_for
from tokenmill.settings import ApiSettings
from tokenmill_ops.flags import as_variables
from tokenmill_ops.supervisor.child import Child, Service
from tokenmill_ops.supervisor.environment import split_lists
from tokenmill_ops.supervisor.plan import make_plan
from tokenmill_ops.supervisor.settings import ServeSettings

NO_FLAGS = dict.fromkeys(ServeSettings.model_fields)


def read(name, variables):
    with mock.patch.dict(os.environ, variables):
        return getattr(ApiSettings(), name)


@given(st.lists(st.text(st.sampled_from('a ,"[]\\\n=é')), min_size=1))
def test_any_values_of_a_repeatable_flag_arrive_whole(values):
    assert read("chat_template", as_variables({"chat_template": values})) == values


@pytest.mark.parametrize(
    ("text", "values"),
    [
        (" a:1\\, b:2,,", ["a:1\\", "b:2"]),
        ("[x]=a,[y]=b", ["[x]=a", "[y]=b"]),
        ("[1,2]", ["[1", "2]"]),
        ("5", ["5"]),
        ('["a:1,2", "b:3"]', ["a:1,2", "b:3"]),
    ],
)
def test_a_variable_is_split_at_commas_unless_it_is_a_json_array_of_strings(text, values):
    assert read("api_keys", {"TOKENMILL_API_KEYS": text}) == values


@pytest.mark.parametrize(
    ("name", "value", "count"),
    [
        ("api_keys", "a:1, b:2", 2),
        ("api_keys", "a:1,2", 1),
        ("admin_keys", "a:1,b:2", 1),
        ("webhooks", "a:s:http://a/,b:s:https://b/", 2),
        ("webhooks", "a:s:http://a/?at=1:2,3:4", 1),
        ("logits_processor", "a,b", 2),
        ("tenant_tokens_per_minute", "5,acme:9", 2),
    ],
)
def test_a_flag_that_lists_whole_values_is_still_split(name, value, count):
    values = read(name, as_variables(split_lists(NO_FLAGS | {name: [value]})))
    assert (len(values), ",".join(values)) == (count, value.replace(" ", ""))


@pytest.mark.parametrize("spell", [None, str.upper, str.lower], ids=["flags", "upper", "lower"])
def test_a_process_holds_only_the_secrets_that_it_reads(spell, monkeypatch, tmp_path):
    names = ("api_key", "api_keys", "admin_keys", "webhooks", "engine_api_key", "files_url")
    variables = as_variables({name: f"secret {name}" for name in names})
    for name, value in variables.items() if spell else ():
        monkeypatch.setenv(spell(name), value)
    planned = make_plan(ServeSettings(device="cpu"), {} if spell else variables, 8000, None)

    def held_by(service):
        command = [sys.executable, "-S", "-c", "import json,os; print(json.dumps({**os.environ}))"]
        log = tmp_path / "environment"
        child = Child(Service("probe", command, service.variables, log=log, may_retire=True))
        wait_for(lambda: child.tend() or child.has_stopped)
        values = json.loads(log.read_text()).values()
        return {value.removeprefix("secret ") for value in values if value.startswith("secret ")}

    api, chores = planned.services
    assert held_by(planned.pools[0].services[0]) == {"engine_api_key"}
    assert held_by(chores) == {"webhooks", "files_url"}
    assert held_by(api) == {"api_keys", "admin_keys", "webhooks", "files_url"}
