#!lua flags=no-writes
-- Returns: the live workers' reports, and for each lane its name, its unfinished jobs, its
-- waiting jobs and the longest wait in milliseconds.
-- include pool

local workers, lanes = {}, {}
for _, worker in ipairs(redis.call('ZRANGE', key('heartbeats'), now_ms, '+inf', 'BYSCORE')) do
  workers[#workers + 1] = redis.call('HGET', key('workers'), worker) or nil
end
for i, lane in ipairs(LANES) do
  local since = redis.call('ZRANGE', key('waiting', lane), 0, 0, 'WITHSCORES')[2] or now_ms
  lanes[i] = {lane, redis.call('XLEN', key('queue', lane)),
    redis.call('ZCARD', key('waiting', lane)), now_ms - since}
end
return {workers, lanes}
