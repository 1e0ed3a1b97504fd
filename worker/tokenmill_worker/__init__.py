"""The worker: claims jobs from the queue and generates their tokens."""

from tokenmill.old_names import serve_old_names
from tokenmill_worker.compat import OLD_NAMES

serve_old_names(__name__, OLD_NAMES)
