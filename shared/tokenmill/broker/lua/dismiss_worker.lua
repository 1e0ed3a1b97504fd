#!lua flags=allow-oom
-- Has a worker told, at its next heartbeat, to leave the fleet. ARGV: the worker.
-- include pool

local PATIENCE_SECONDS = 600

redis.call('SET', key('dismissed', ARGV[1]), '', 'EX', PATIENCE_SECONDS)
