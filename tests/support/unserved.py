"""Spares a test the minutes for which a job that no worker can run is kept waiting."""

import json

from tokenmill.broker.keys import Kind, pool_key


def wait_longer(server, pool, seconds):
    """As if every line that the last sweep found unserved had been so for `seconds` more."""
    key = pool_key(pool, Kind.UNSERVED)
    for field, text in server.client.hgetall(key).items():
        line = json.loads(text)
        line["since_ms"] -= 1000 * seconds
        server.client.hset(key, field, json.dumps(line))
