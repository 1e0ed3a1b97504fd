#!lua
-- Adds a turn to a conversation. With no allow-oom flag, a full store refuses this script.
-- ARGV: the part that the turn continues, or ''; the name and the items of the part that all
-- continuations of the previous response share; those of the turn's own; the milliseconds for
-- which it may be needed. Returns 0 if the part that it continues has gone.

local parts = KEYS[1] .. 'conversation'
local parent, shared, own = ARGV[1], ARGV[2], ARGV[4]

local function add(name, its_parent, items)
  if redis.call('HSETNX', parts, 'items:' .. name, items) == 1 and its_parent ~= '' then
    redis.call('HSET', parts, 'parent:' .. name, its_parent)
    redis.call('HINCRBY', parts, 'uses:' .. its_parent, 1)
  end
end

if parent ~= '' and redis.call('HEXISTS', parts, 'items:' .. parent) == 0 then return 0 end
add(shared, parent, ARGV[3])
add(own, shared, ARGV[5])
if redis.call('HSETNX', parts, 'hold:' .. own, own) == 1 then
  redis.call('HINCRBY', parts, 'uses:' .. own, 1)
end
if redis.call('PTTL', parts) < tonumber(ARGV[6]) then redis.call('PEXPIRE', parts, ARGV[6]) end
return 1
