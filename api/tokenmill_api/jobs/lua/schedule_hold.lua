#!lua flags=allow-oom
-- Says when to look at a hold again. ARGV: the hold, the least milliseconds from now, and the
-- earliest time.
-- include pool

redis.call('ZADD', key('holds'), math.max(now_ms + ARGV[2], tonumber(ARGV[3])), ARGV[1])
