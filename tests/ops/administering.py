"""The commands that administer, run in this process as a user would type them."""

import io
import json
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import pytest

from tests.ops.serving import environment
from tokenmill_ops.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class Commands:
    def __init__(self, *flags, **variables):
        self._flags = flags
        self._variables = variables

    def run(self, *words):
        out, err = io.StringIO(), io.StringIO()
        with (
            mock.patch.dict(os.environ, environment(**self._variables), clear=True),
            mock.patch.object(sys, "argv", ["tokenmill", *words, *self._flags]),
            mock.patch.object(sys, "excepthook"),  # typer replaces it
            mock.patch("gc.set_threshold"),
            redirect_stdout(out),
            redirect_stderr(err),
            pytest.raises(SystemExit) as ending,
        ):
            main()
        return Outcome(ending.value.code, out.getvalue(), err.getvalue())

    def text(self, *words):
        outcome = self.run(*words)
        assert (outcome.status, outcome.err) == (0, "")
        return outcome.out

    def json(self, *words):
        return json.loads(self.text(*words, "--format=json"))

    def failure(self, *words):
        """The one line of a command that must fail."""
        outcome = self.run(*words, "--format=json")
        [line] = outcome.err.splitlines()
        assert outcome.status and not outcome.out and line.startswith("tokenmill: error: ")
        return line
