#!lua flags=no-writes
-- ARGV: '1' to leave the workers out.
-- Returns: the live workers' reports; for each lane its name, its unfinished jobs, its waiting
-- jobs, the longest wait in milliseconds, and the longest at the head of a line that is served;
-- the lines that are not; the shards that this one lists; and the pool's counts.
-- include pool
-- include format_1
-- include matching
-- include lines

local function served_since(lane)
  local since = now_ms
  for affinity, needs in pairs(read_lines(lane)) do
    local is_served = redis.call('HEXISTS', key('unserved'), lane .. ':' .. affinity) == 0
    local head = is_served and head_of({needs}, lane)
    since = math.min(since, head and redis.call('ZSCORE', key('waiting', lane), head.id) or since)
  end
  return since
end

local workers, lanes, unserved = {}, {}, redis.call('HVALS', key('unserved'))
local live = ARGV[1] ~= '1' and redis.call('ZRANGE', key('heartbeats'), now_ms, '+inf', 'BYSCORE')
for _, worker in ipairs(live or {}) do
  workers[#workers + 1] = redis.call('HGET', key('workers'), worker) or nil
end
for i, lane in ipairs(LANES) do
  local since = redis.call('ZRANGE', key('waiting', lane), 0, 0, 'WITHSCORES')[2] or now_ms
  lanes[i] = {lane, redis.call('XLEN', key('queue', lane)),
    redis.call('ZCARD', key('waiting', lane)), now_ms - since,
    now_ms - (#unserved > 0 and served_since(lane) or since)}
end
return {workers, lanes, unserved, redis.call('ZRANGE', key('shards'), 0, -1),
  redis.call('HGETALL', key('counts'))}
