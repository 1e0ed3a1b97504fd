#!lua flags=allow-oom
-- Puts a chore on the agenda, unless it is there. ARGV: the chore, its subject, the delay in ms.
-- include pool

redis.call('ZADD', key('agenda', ARGV[1]), 'NX', now_ms + ARGV[3], ARGV[2])
