"""Programs that write the generated parts of the docs and the tests."""
