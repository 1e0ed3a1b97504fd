#!lua flags=allow-oom
-- Runs on a model's first shard, which lists the others. ARGV: how many there should be in all,
-- then the ids to add, in order, until there are. Returns: the others' ids.
-- include pool

local count = redis.call('ZCARD', key('shards')) + 1
local before = count
for i = 2, #ARGV do
  if count >= tonumber(ARGV[1]) then break end
  count = count + redis.call('ZADD', key('shards'), 'NX', count, ARGV[i])
end
if count > before then
  for _, worker in ipairs(redis.call('HKEYS', key('workers'))) do
    redis.call('SPUBLISH', key('wake', worker), '?')
  end
end
return redis.call('ZRANGE', key('shards'), 0, -1)
