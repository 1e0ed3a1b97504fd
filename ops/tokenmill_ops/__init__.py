"""The command line, the supervisor and the benchmarks."""

from tokenmill.old_names import serve_old_names
from tokenmill_ops.compat import OLD_NAMES

serve_old_names(__name__, OLD_NAMES)
