"""Records, model metadata and the broker: what the front end and the workers have in common."""

from tokenmill.compat import OLD_NAMES
from tokenmill.old_names import serve_old_names

__version__ = "0.1.0"

serve_old_names(__name__, OLD_NAMES)
