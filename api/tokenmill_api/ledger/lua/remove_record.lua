#!lua flags=allow-oom
-- Removes a file or an ended batch, and leaves its bytes to a chore. ARGV: its id.
-- Returns: its idempotency key, if it has one.
-- include pool
-- include records

local id = ARGV[1]
local tenant, listings, path, idempotency_key = unpack(
  redis.call('HMGET', key('record', id), 'tenant', 'listings', 'path', 'idempotency_key'))
strike_off('expire', id)
if not tenant then return false end

for name in string.gmatch(listings, '%S+') do redis.call('ZREM', key('index', name, tenant), id) end
redis.call('DEL', key('record', id))
schedule('discard', path, now_ms)
return idempotency_key
