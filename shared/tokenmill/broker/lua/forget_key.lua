#!lua flags=allow-oom
-- Deletes the idempotency key KEYS[1], if it still stands for the job ARGV[1].

local value = redis.call('GET', KEYS[1])
if value and string.match(value, '%S+$') == ARGV[1] then redis.call('DEL', KEYS[1]) end
