#!lua flags=allow-oom
-- Deletes KEYS[1], an idempotency key or a lock, if it still stands for ARGV[1].

local value = redis.call('GET', KEYS[1])
if value and string.match(value, '%S+$') == ARGV[1] then redis.call('DEL', KEYS[1]) end
