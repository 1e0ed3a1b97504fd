"""What kernels must know of the logprobs in a log. They import it without the records."""

LOWEST_LOGPROB = -9999.0
"""Stands for the logprob of an impossible token, since JSON has no infinity."""
UNKNOWN_RANK = 0
"""Stands for the rank of a token beyond the alternatives, where an attached engine gives none."""
