-- Queues a job, unless it exists or a limit keeps it out. The record and the view stay opaque.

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
  redis.call('HSET', key('job', id),
    'version', terms.version, 'record', record, 'view', view, 'url', terms.url,
    'stored', terms.stored and 1 or 0, 'tenant', terms.tenant, 'lane', terms.lane,
    'affinity', terms.affinity, 'fingerprint', terms.fingerprint,
    'context_tokens', terms.context_tokens, 'idempotency_key', terms.idempotency_key,
    'entry', redis.call('XADD', queue, '*', 'job', id), 'order', now_us,
    'choices', terms.choices,
    'least_tokens', terms.least_tokens, 'needed_tokens', terms.least_tokens, 'needed_at', 0,
    'most_tokens', terms.most_tokens,
    'max_attempts', terms.max_attempts, 'attempts', 0, 'strikes', 0, 'failovers', 0,
    'length', 0, 'mark', '', 'generated_tokens', 0, 'finished_choices', 0,
    'created_ms', now_ms, 'deadline_ms', now_ms + terms.deadline_ms,
    'retention_ms', terms.retention_ms)
  redis.call('ZADD', key('deadlines'), now_ms + terms.deadline_ms, id)
  if terms.announced_as then
    redis.call('HSET', key('job', id), 'announced_as', terms.announced_as)
  end
  if terms.announcement then
    redis.call('HSET', key('job', id), 'announcement', cjson.encode(terms.announcement))
  end
  if terms.ended_record then
    redis.call('HSET', key('job', id), 'ended_record', terms.ended_record)
  end
  if terms.listed then redis.call('ZADD', key('listing', terms.tenant), 0, id) end
  join_line(id)
  return {'created', 0}
end
