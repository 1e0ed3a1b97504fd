-- Webhook events. The script that ends a job or a batch also writes its event, so none is lost.

local OUTBOX_VERSION = 1

-- Does nothing for a tenant that has no webhook.
local function announce(tenant, event_type, id)
  if redis.call('ZSCORE', key('hooked'), tenant) then
    local event = table.concat({OUTBOX_VERSION, event_type, id, now_ms}, ' ')
    redis.call('ZADD', key('outbox', tenant), now_ms, event)
  end
end
