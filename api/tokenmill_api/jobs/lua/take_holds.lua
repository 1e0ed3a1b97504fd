#!lua flags=allow-oom
-- Returns the holds that are due, and keeps them from other front ends for a while.
-- ARGV: the most to take, and the milliseconds after which they are due again.
-- include pool

local due = redis.call('ZRANGE', key('holds'), 0, now_ms, 'BYSCORE', 'LIMIT', 0, ARGV[1])
for _, hold in ipairs(due) do redis.call('ZADD', key('holds'), now_ms + ARGV[2], hold) end
return due
