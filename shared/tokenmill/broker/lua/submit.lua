#!lua
-- Queues a job, unless it exists. With no allow-oom flag, a full store refuses this script.
-- ARGV: the terms as JSON, the job's record, the front end's view. Both of those stay opaque.
-- Returns: the outcome, and after a refusal the seconds to wait if they are known.
-- include pool
-- include lifecycle
-- include quota

local terms = cjson.decode(ARGV[1])
local id, queue = terms.id, key('queue', terms.lane)

if redis.call('EXISTS', key('job', id)) == 1 then return {'exists', 0} end
if redis.call('XLEN', queue) >= terms.max_queued then return {'queue_full', 0} end

local quota, unfinished = terms.quota, key('unfinished', terms.tenant)
if quota.jobs and redis.call('SCARD', unfinished) >= quota.jobs then return {'too_many_jobs', 0} end
if quota.tokens then
  local seconds = seconds_until_affordable(terms.tenant, terms.prompt_tokens, quota.tokens)
  if seconds > 0 then return {'too_many_tokens', seconds} end
  charge(terms.tenant, terms.prompt_tokens)
  redis.call('HSET', key('job', id), 'metered_tenant', terms.tenant)
end
if quota.jobs then redis.call('SADD', unfinished, id) end

create_queues()
redis.call('HSET', key('job', id),
  'version', terms.version, 'record', ARGV[2], 'view', ARGV[3], 'url', terms.url,
  'stored', terms.stored and 1 or 0, 'tenant', terms.tenant, 'lane', terms.lane,
  'affinity', terms.fingerprint, 'idempotency_key', terms.idempotency_key,
  'entry', redis.call('XADD', queue, '*', 'job', id), 'order', now_us,
  'choices', terms.choices, 'least_tokens', terms.least_tokens, 'most_tokens', terms.most_tokens,
  'max_attempts', terms.max_attempts, 'attempts', 0, 'strikes', 0, 'failovers', 0,
  'length', 0, 'mark', '', 'generated_tokens', 0, 'finished_choices', 0,
  'created_ms', now_ms, 'deadline_ms', now_ms + terms.deadline_ms,
  'retention_ms', terms.retention_ms)
redis.call('ZADD', key('deadlines'), now_ms + terms.deadline_ms, id)
redis.call('ZADD', key('listing', terms.tenant), 0, id)
join_line(id)
return {'created', 0}
