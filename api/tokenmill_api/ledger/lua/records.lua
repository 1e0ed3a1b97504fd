-- The ledger's records: files and batches. Their times are the store's, in whole seconds.
-- include agenda

local now = math.floor(now_ms / 1000)

local function set_fields(id, fields)
  for name, value in pairs(fields) do redis.call('HSET', key('record', id), name, value) end
end

local function remove_after(id, seconds)
  redis.call('HSET', key('record', id), 'removed_at', now + seconds)
  schedule('expire', id, (now + seconds) * 1000)
end

-- `record` is a NewRecord. Its path stops being a draft, which would be discarded.
local function add_record(record)
  local id, fields = record.id, record.fields
  set_fields(id, fields)
  set_fields(id, {id = id, created_at = now, listings = table.concat(record.listings, ' ')})
  for _, name in ipairs(record.listings) do
    redis.call('ZADD', key('index', name, fields.tenant), 0, id)
  end
  strike_off('discard', fields.path)
  if record.lifetime_seconds then remove_after(id, record.lifetime_seconds) end
end

-- Names and values in turn. A record past its time is gone, whether or not a chore has run.
local function read_record(id)
  if tonumber(redis.call('HGET', key('record', id), 'removed_at') or now + 1) <= now then
    return {}
  end
  return redis.call('HGETALL', key('record', id))
end
