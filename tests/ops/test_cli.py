import subprocess
import sys
from pathlib import Path

import pytest
import typer
from pydantic import Field, SecretStr
from typer.testing import CliRunner

from tokenmill import __version__
from tokenmill.settings import ApiSettings
from tokenmill_ops.cli import build_app, every_command, main
from tokenmill_ops.flags import as_variables, flag_for, settings_class_of, variable_for, with_flags


class GrownSettings(ApiSettings):
    shiny: bool = True
    """Whether to shine."""
    token: SecretStr | None = None
    """A secret."""
    ratio: float = Field(0.5, gt=0)
    """A share."""


def parse(*arguments, variables=None):
    """The settings that a command would get, and the variables that it would pass on."""
    seen = []

    def command(settings: GrownSettings, context: typer.Context) -> None:
        seen.extend([settings, as_variables(context.params)])

    app = typer.Typer()
    app.command()(with_flags(command))
    CliRunner().invoke(app, arguments, env=variables, catch_exceptions=False)
    return seen


def test_a_flag_beats_a_variable_which_beats_the_default():
    variables = {"TOKENMILL_PORT": "1", "TOKENMILL_HOST": "::", "TOKENMILL_RATIO": ""}
    settings, _ = parse("--port=0", variables=variables)
    assert (settings.port, settings.host, settings.ratio, settings.shiny) == (0, "::", 0.5, True)


def test_a_new_field_is_a_flag_that_a_child_reads_back_from_its_environment():
    flags = (
        "--no-shiny",
        "--token=a b",
        "--ratio=1e-9",
        "--model=x",
        "--model=y",
        "--data-dir=/ d",
    )
    settings, variables = parse(*flags)
    assert (settings.shiny, settings.token.get_secret_value()) == (False, "a b")
    assert (settings.ratio, settings.model, settings.data_dir) == (1e-9, ["x", "y"], Path("/ d"))
    assert parse(variables=variables) == [settings, {}]


@pytest.mark.parametrize(("typed", "command"), every_command().items())
def test_help_names_every_flag_and_variable(typed, command):
    result = CliRunner().invoke(build_app(), [*typed.split(), "--help"])
    words = {word.strip(";]") for word in result.output.split()}
    for name, field in settings_class_of(command).model_fields.items():
        assert {flag_for(name), variable_for(name)} <= words
        assert field.description


def test_the_installed_script_shows_its_version():
    script = Path(sys.executable).with_name("tokenmill")
    assert subprocess.check_output([script, "--version"], text=True) == f"tokenmill {__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("api --port 70000", "--port (TOKENMILL_PORT): input should be less than or equal"),
        ("worker --lease-seconds nan", "--lease-seconds (TOKENMILL_LEASE_SECONDS): input should"),
        ("worker --device tpu", "'auto', 'cpu' or 'cuda'"),
        ("serve --workers 3:1", "--workers (TOKENMILL_WORKERS): must be N or MIN:MAX"),
        ("serve --workers many", "must be N or MIN:MAX"),
        ("serve --workers 2 --metrics-port 65535", "--metrics-port: a worker would get port 65536"),
        ("serve --workers 2 --metrics-port 7999", "--metrics-port: a worker would get port 8000"),
        ("bench --url localhost:8000", "--url (TOKENMILL_URL): must be an http"),
        ("bench --clients 1,0", "--clients (TOKENMILL_CLIENTS): input should be greater"),
        ("bench --extra-body {", "--extra-body (TOKENMILL_EXTRA_BODY): is not valid JSON"),
    ],
)
def test_a_bad_setting_gets_one_line(arguments, cause, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["tokenmill", *arguments.split()])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it
    with pytest.raises(SystemExit, match="2"):
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("tokenmill: error: ")
    assert cause in line
