#!lua flags=allow-oom
-- Changes the roster or the offers, in a full store too.
-- ARGV: which of them, then names and values in turn. An empty value deletes its name.
-- include pool

local hash = ({roster = key('roster'), offers = key('offers')})[ARGV[1]]
for i = 2, #ARGV, 2 do
  if ARGV[i + 1] == '' then
    redis.call('HDEL', hash, ARGV[i])
  else
    redis.call('HSET', hash, ARGV[i], ARGV[i + 1])
  end
end
