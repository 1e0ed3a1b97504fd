#!lua flags=allow-oom
-- Takes a tenant's due events for one attempt, and puts each off to its next attempt, so that
-- only a success has to be reported. The pause is the event's age, and so doubles every time.
-- ARGV: the tenant, the most to take, the shortest and the longest pause, and the age at which
-- this attempt is the last. Returns: each event, and 1 if this is its last attempt.
-- include pool

local outbox, taken = key('outbox', ARGV[1]), {}
local shortest_ms, longest_ms, oldest_ms = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])

for i, event in ipairs(redis.call('ZRANGE', outbox, 0, now_ms, 'BYSCORE', 'LIMIT', 0, ARGV[2])) do
  local age_ms = now_ms - string.match(event, '%d+$')
  redis.call('ZADD', outbox, now_ms + math.max(shortest_ms, math.min(age_ms, longest_ms)), event)
  taken[i] = {event, age_ms >= oldest_ms and 1 or 0}
end
return taken
