#!lua flags=allow-oom
-- Records which tenants have a webhook. ARGV: those tenants. Returns: those with an event due.
-- include pool

local REFRESH_MS = 5000
-- While a setting is rolled out, processes disagree, and the one that has the webhook wins.
local UNCLAIMED_MS = 15000
local ORPHANED_OUTBOX_MS = 24 * 3600 * 1000

local due = {}
for _, tenant in ipairs(ARGV) do
  if now_ms - (redis.call('ZSCORE', key('hooked'), tenant) or 0) > REFRESH_MS then
    redis.call('ZADD', key('hooked'), now_ms, tenant)
    redis.call('PERSIST', key('outbox', tenant))
  end
  if redis.call('ZCOUNT', key('outbox', tenant), 0, now_ms) > 0 then due[#due + 1] = tenant end
end
for _, tenant in ipairs(redis.call('ZRANGE', key('hooked'), 0, now_ms - UNCLAIMED_MS, 'BYSCORE')) do
  redis.call('ZREM', key('hooked'), tenant)
  redis.call('PEXPIRE', key('outbox', tenant), ORPHANED_OUTBOX_MS)
end
return due
