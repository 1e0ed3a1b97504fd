"""One module a command: a function whose `settings` parameter declares its flags.

A command imports what it runs inside the function, so that `--help` and the other commands never
pay for it.
"""
