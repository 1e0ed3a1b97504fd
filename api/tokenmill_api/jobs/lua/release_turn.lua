#!lua flags=allow-oom
-- Drops a turn's hold, and the parts that nothing else uses.
-- ARGV: the turn's own part, and the most parts to delete. Returns 1 if there may be more.

local parts, hold = KEYS[1] .. 'conversation', 'hold:' .. ARGV[1]
local name = redis.call('HGET', parts, hold)

for _ = 1, tonumber(ARGV[2]) do
  if not name or redis.call('HINCRBY', parts, 'uses:' .. name, -1) > 0 then
    name = false
    break
  end
  local parent = redis.call('HGET', parts, 'parent:' .. name)
  redis.call('HDEL', parts, 'items:' .. name, 'parent:' .. name, 'uses:' .. name)
  name = parent
end
-- The hold takes over the deleted part's use of its parent, so the next call goes on from there.
if name then redis.call('HSET', parts, hold, name) else redis.call('HDEL', parts, hold) end
return name and 1 or 0
