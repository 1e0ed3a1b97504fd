"""One adapter for each kind of server. Each only translates, and keeps no state of a job."""
