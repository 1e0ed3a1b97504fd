-- Queues a job, unless it exists or a limit keeps it out. The record and the view stay opaque,
-- and so do `terms.fields`, the names and values with which the job's hash begins.

local function admit(terms, record, view)
  local id, queue = terms.id, key('queue', terms.lane)

  if redis.call('EXISTS', key('job', id)) == 1 then return {'exists', 0} end
  if redis.call('XLEN', queue) >= terms.max_queued then return {'queue_full', 0} end

  local quota, unfinished = terms.quota, key('unfinished', terms.tenant)
  if quota.jobs and redis.call('SCARD', unfinished) >= quota.jobs then
    return {'too_many_jobs', 0}
  end
  if quota.tokens then
    local seconds = seconds_until_affordable(terms.tenant, terms.prompt_tokens, quota.tokens)
    if seconds > 0 then return {'too_many_tokens', seconds} end
    charge(terms.tenant, terms.prompt_tokens)
    redis.call('HSET', key('job', id), 'metered_tenant', terms.tenant)
  end
  if quota.jobs then redis.call('SADD', unfinished, id) end

  create_queues()
  redis.call('DEL', key('log', id)) -- in case its job was evicted, or deleted by hand
  local owner, notes
  if #terms.prefixes > 0 then owner, notes = look_up_prefixes(terms.prefixes) end
  terms.order = now_us
  redis.call('HSET', key('job', id), 'status', 'queued', 'record', record, 'view', view,
    'entry', redis.call('XADD', queue, '*', 'job', id), 'order', now_us,
    'created_ms', now_ms, 'deadline_ms', now_ms + terms.deadline_ms, unpack(terms.fields))
  if notes then redis.call('HSET', key('job', id), 'prefixes', notes) end
  redis.call('ZADD', key('deadlines'), now_ms + terms.deadline_ms, id)
  if terms.listed then redis.call('ZADD', key('listing', terms.tenant), 0, id) end
  if not (owner and reserve(terms, owner)) then offer(terms) end
  return {'created', 0}
end
