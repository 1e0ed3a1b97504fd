"""Checkpoints, plugins and replicated stores that tests of several packages use."""

# Token ids of the harness's model.
EOS, NEWLINE, GARDEN, APPLE = 2, 198, 4480, 11977
