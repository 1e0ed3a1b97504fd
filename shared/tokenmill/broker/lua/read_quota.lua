#!lua flags=allow-oom
-- ARGV: the tenant. Returns: its unfinished jobs and its tokens of the last minute.
-- include pool
-- include quota

return {redis.call('SCARD', key('unfinished', ARGV[1])), (read_spent(ARGV[1]))}
