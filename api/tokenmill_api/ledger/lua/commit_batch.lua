#!lua flags=allow-oom
-- The only way in which a chore changes a batch. It takes the chore's lease and the step that the
-- chore started from, so neither a thawed chore nor a repeated call has any effect.
-- ARGV: the fence and the change as JSON, the checkpoint, and the results to append.
-- Returns: 1, or 0 if the fence holds the change back.
-- include pool
-- include records
-- include outbox
-- include usage

local ENDINGS = {completed = true, failed = true, expired = true, cancelled = true}

local fence, change = cjson.decode(ARGV[1]), cjson.decode(ARGV[2])
local id = fence.subject
local step, status, tenant, path, retention_seconds = unpack(
  redis.call('HMGET', key('record', id), 'step', 'status', 'tenant', 'path', 'retention_seconds'))
if not holds(fence.chore, id, fence.lease) or tonumber(step) ~= fence.step then return 0 end

set_fields(id, change.fields or {})
redis.call('HINCRBY', key('record', id), 'step', 1)
if ARGV[3] ~= '' then redis.call('SET', key('checkpoint', id), ARGV[3]) end
if change.has_spilled then redis.call('DEL', key('results', id)) end
if ARGV[4] ~= '' then redis.call('APPEND', key('results', id), ARGV[4]) end
for pool, figures in pairs(change.usage or {}) do count_usage(tenant, figures, pool) end

local has_ended = ENDINGS[change.status or '']
if has_ended or change.status and status ~= 'cancelling' then
  set_fields(id, {status = change.status, [change.status .. '_at'] = now})
end
if has_ended or change.next_chore then strike_off(fence.chore, id) end
if change.next_chore then schedule(change.next_chore, id, now_ms) end
if has_ended then
  for _, file in ipairs(change.files or {}) do add_record(file) end
  redis.call('DEL', key('checkpoint', id), key('results', id))
  redis.call('SREM', key('unfinished', tenant), id)
  schedule('discard', path, now_ms)
  remove_after(id, retention_seconds)
  announce(tenant, 'batch.' .. change.status, id)
end
return 1
