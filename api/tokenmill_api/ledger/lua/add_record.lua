#!lua
-- Adds a file or a batch, unless it exists. ARGV: the record as JSON, and a batch's first chore.
-- Returns: the record as it is stored.
-- include pool
-- include records

local record = cjson.decode(ARGV[1])
if redis.call('EXISTS', key('record', record.id)) == 0 then
  add_record(record)
  if ARGV[2] then
    schedule(ARGV[2], record.id, now_ms)
    redis.call('SADD', key('unfinished', record.fields.tenant), record.id)
  end
end
return redis.call('HGETALL', key('record', record.id))
