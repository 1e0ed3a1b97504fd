#!lua flags=allow-oom
-- Runs each command that tokenmill uses, and leaves nothing behind. Like the other scripts, it
-- reaches a key that it has not declared. KEYS[1] is a prefix that no pool has.
-- Returns: the name and the error of each command that was refused.

local k = KEYS[1] .. 'probe'

-- Each list starts with no key.
local TRIALS = {
  {{'TIME'}, {'SPUBLISH', k, ''}},
  {{'GET', k}, {'MGET', k}, {'SET', k, 1}, {'APPEND', k, 1}, {'EXISTS', k}, {'EXPIRE', k, 1},
    {'PEXPIRE', k, 1000}, {'PTTL', k}, {'PERSIST', k}, {'PEXPIREAT', k, 1}},
  {{'HSET', k, 'a', 1}, {'HSETNX', k, 'a', 1}, {'HINCRBY', k, 'a', 1}, {'HGET', k, 'a'},
    {'HMGET', k, 'a'}, {'HEXISTS', k, 'a'}, {'HGETALL', k}, {'HKEYS', k}, {'HVALS', k},
    {'HDEL', k, 'a'}},
  {{'SADD', k, 'a'}, {'SCARD', k}, {'SREM', k, 'a'}},
  {{'ZADD', k, 0, 'a'}, {'ZINCRBY', k, 1, 'a'}, {'ZCARD', k}, {'ZCOUNT', k, 0, 1},
    {'ZSCORE', k, 'a'}, {'ZRANDMEMBER', k}, {'ZRANGE', k, 0, 0}, {'ZREVRANGE', k, 0, 0},
    {'ZREVRANGEBYLEX', k, '+', '-'}, {'ZREM', k, 'a'}},
  {{'XADD', k, '0-1', 'a', 1}, {'XLEN', k}, {'XRANGE', k, '-', '+'}, {'XREVRANGE', k, '+', '-'},
    {'XDEL', k, '0-1'}},
  {{'XGROUP CREATE', k, 'g', 0, 'MKSTREAM'}, {'XCLAIM', k, 'g', 'c', 0, '0-1', 'FORCE'},
    {'XPENDING', k, 'g'}, {'XACK', k, 'g', '0-1'}, {'XGROUP DELCONSUMER', k, 'g', 'c'}},
}

local refusals = {}

local function try(name, ...)
  local words = {}
  for word in string.gmatch(name, '%S+') do words[#words + 1] = word end
  for _, word in ipairs({...}) do words[#words + 1] = word end
  local reply = redis.pcall(unpack(words))
  local cause = type(reply) == 'table' and reply.err
  -- A missing group or stream only follows from an earlier refusal.
  if cause and not (string.find(cause, '^NOGROUP') or string.find(cause, 'key to exist')) then
    refusals[#refusals + 1] = {name, cause}
  end
  return not cause
end

if try('DEL', k) then
  for _, commands in ipairs(TRIALS) do
    for _, command in ipairs(commands) do try(unpack(command)) end
    redis.call('DEL', k)
  end
end
return refusals
