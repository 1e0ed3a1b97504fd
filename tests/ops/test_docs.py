import pytest

from tools.flag_tables import FIELDS, PAGE, rows_of, with_current_tables


def test_the_tables_of_flags_are_current():
    assert PAGE.read_text() == with_current_tables(PAGE.read_text()), "run `make docs`"


@pytest.mark.parametrize("command", FIELDS)
def test_every_flag_of_every_command_is_documented(command):
    assert set(rows_of(command)) <= set(PAGE.read_text().splitlines())
