"""One dialect for each endpoint: it validates a request, converts it, and renders its reply."""
