"""The HTTP front end. It never imports torch."""

from tokenmill.old_names import serve_old_names
from tokenmill_api.compat import OLD_NAMES

serve_old_names(__name__, OLD_NAMES)
