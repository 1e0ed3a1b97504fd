#!lua flags=allow-oom
-- Does what falls due with time, so that it happens with no worker running too.
-- ARGV: the most jobs to handle of each kind, and '1' to reap silent workers.
-- Returns: whether more is due, the job and the idempotency key of each job it forgot, and the
-- endings to log.
-- include pool
-- include lifecycle
-- include unserved

local limit = tonumber(ARGV[1])

create_queues()
if ARGV[2] == '1' then reap_silent_workers() end
end_reservations()
local expired = expire_overdue_jobs(limit)
local failed = review_lines(limit)

local keys = {}
local due = redis.call('ZRANGE', key('retained'), 0, now_ms - 1, 'BYSCORE', 'LIMIT', 0, limit)
for _, entry in ipairs(due) do
  local id, idempotency_key, tenant = string.match(entry, '^(%S+) (%S*) (.*)$')
  redis.call('ZREM', key('retained'), entry)
  -- A job with no expiry was submitted anew, under its old idempotency key. That it exists would
  -- not tell: Redis 7.0 expires keys by the time at which the script began.
  if redis.call('PTTL', key('job', id)) ~= -1 then
    redis.call('ZREM', key('listing', tenant), id)
    if idempotency_key ~= '' then keys[#keys + 1] = {id, idempotency_key} end
  end
end
local endings = take_endings(limit)
return {math.max(expired, failed, #due, #endings) == limit and 1 or 0, keys, endings}
