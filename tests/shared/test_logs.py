import json
import logging
import socket
import subprocess
import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from harness.scripted import RAISE
from harness.waiting import wait_for
from tests.support.observing import json_lines
from tokenmill.jobs import new_job_id
from tokenmill.logs import JsonFormatter, TextFormatter

JOB = new_job_id("0123abcd")
FORGERY = "\r\n2030-01-01 00:00:00,000 ERROR tokenmill: forged\u2028\x85\x1b[2K\u202e\ud800"


def record(message, *arguments, error=None, **extra):
    exc_info = error and (type(error), error, None)
    made = logging.LogRecord("tokenmill", logging.INFO, "", 0, message, arguments, exc_info)
    made.__dict__.update(extra)
    return made


@given(st.text())
@example(FORGERY)
def test_no_text_makes_a_line_of_its_own(text):
    hostile = record("saw %s.", text, error=ValueError(text))
    first, *rest = TextFormatter().format(hostile).splitlines()
    assert rest and all(line.startswith("  | ") for line in rest)
    assert all(line.isprintable() for line in (first, *rest))

    line = JsonFormatter().format(hostile)
    assert line.isascii() and line.isprintable()
    assert json.loads(line)["message"] == f"saw {text}."


def test_a_job_id_among_the_arguments_is_a_field_and_fields_replace_nothing():
    fields = {"level": "error", "seconds": 1.5}
    entry = json.loads(JsonFormatter().format(record("%d of %s", 3, JOB, fields=fields)))
    assert (entry["job_id"], entry["level"], entry["seconds"]) == (JOB, "info", 1.5)
    assert "job_id" not in json.loads(JsonFormatter().format(record("%s", f"said {JOB}")))


@pytest.mark.parametrize("arguments", ["'info'", "'info', 'json'"])
def test_each_message_is_shown_once_and_libraries_only_warn(arguments):
    program = f"""
import logging, warnings, huggingface_hub.utils
from tokenmill.logs import configure_logging
configure_logging({arguments})
logging.getLogger("tokenmill_api.app").info("ours")
logging.getLogger("tokenmill_api.app").debug("hidden")
logging.getLogger("uvicorn.error").info("hidden")
logging.getLogger("huggingface_hub.file_download").warning("theirs")
warnings.warn("Python's")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    lines = done.stderr.splitlines()
    for line, word in zip(lines, ("ours", "theirs", "Python's"), strict=True):
        assert word in line and line.startswith('{"time"') == ("json" in arguments)


def test_a_fleet_logs_json_with_job_ids_and_summaries_and_no_prompt(fleet):
    settings = {"log_format": "json", "log_level": "debug", "summary_seconds": 0.05}
    api, worker = fleet.start_api(**settings), fleet.start_worker(**settings)
    good = fleet.submit({"prompt": "zanzibar", "max_tokens": 7, "ignore_eos": True})
    fleet.finish(good)
    bad = fleet.submit({"prompt": f"zanzibar {RAISE}"})
    with socket.create_connection(("127.0.0.1", api.port)) as connection:
        connection.sendall(b"zanzibar\r\n\r\n")
        connection.recv(1)

    def find(process, **wanted):
        def found():
            return [line for line in json_lines(process) if wanted.items() <= line.items()]

        return wait_for(found, f"a line with {wanted}")[0]

    assert find(worker, job_id=good, status="completed")["output_tokens"] == 7
    assert find(worker, job_id=bad, status="failed")["level"] == "warning"
    assert "RuntimeError" in find(worker, job_id=bad, level="error")["exception"]
    assert "tokens/s" in find(worker, logger="tokenmill_worker.summary")["message"]
    assert find(api, logger="tokenmill_api.traffic")["requests_per_second"] > 0
    assert find(api, logger="uvicorn.error")["level"] == "warning"
    assert "zanzibar" not in api.log + worker.log
    # However many periods went by, only those with a request have a line.
    assert api.log.count("tokenmill_api.traffic") <= 2
