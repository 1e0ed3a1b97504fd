#!lua flags=allow-oom
-- Does what falls due with time, so that it happens with no worker running too.
-- ARGV: the most jobs to handle of each kind, and '1' to reap silent workers.
-- Returns: whether more is due, then the job and the idempotency key of each job it forgot.
-- include pool
-- include lifecycle

local limit = tonumber(ARGV[1])
local STRANDED_MS = 10 * 60 * 1000

-- After a change of model, the pool may have workers but none that can ever run an older job.
local function fail_stranded_jobs(lane)
  local ids = redis.call('ZRANGE', key('waiting', lane), 0, now_ms - STRANDED_MS, 'BYSCORE',
    'LIMIT', 0, 32)
  if #ids == 0 then return end
  local served = {}
  for _, worker in ipairs(worker_reports()) do
    served[worker.fingerprint] = true
    served[worker.fingerprint .. '+' .. worker.weights] = true
  end
  for _, id in ipairs(next(served) and ids or {}) do
    local affinity = read_job(id, 'affinity').affinity
    if affinity and not served[affinity] then
      end_job(id, 'failed', 'model_changed',
        'The workers of this model now have other weights or another tokenizer than this job.')
    end
  end
end

create_queues()
for _, lane in ipairs(LANES) do fail_stranded_jobs(lane) end
if ARGV[2] == '1' then reap_silent_workers() end
local expired = expire_overdue_jobs(limit)

local keys = {}
local due = redis.call('ZRANGE', key('retained'), 0, now_ms - 1, 'BYSCORE', 'LIMIT', 0, limit)
for _, entry in ipairs(due) do
  local id, idempotency_key, tenant = string.match(entry, '^(%S+) (%S*) (.*)$')
  redis.call('ZREM', key('retained'), entry)
  -- A job that still exists was submitted anew, under its old idempotency key.
  if redis.call('EXISTS', key('job', id)) == 0 then
    redis.call('ZREM', key('listing', tenant), id)
    if idempotency_key ~= '' then keys[#keys + 1] = {id, idempotency_key} end
  end
end
return {math.max(expired, #due) == limit and 1 or 0, keys}
