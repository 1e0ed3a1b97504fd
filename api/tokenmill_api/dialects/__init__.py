"""One dialect for each endpoint: it validates a request, translates it, and renders its reply."""
