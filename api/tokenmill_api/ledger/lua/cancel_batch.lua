#!lua flags=allow-oom
-- Marks a batch for its chores to wind down. ARGV: its id. Returns: the batch.
-- include pool
-- include records

local status = redis.call('HGET', key('record', ARGV[1]), 'status')
if status == 'validating' or status == 'in_progress' then
  set_fields(ARGV[1], {status = 'cancelling', cancelling_at = now})
end
return read_record(ARGV[1])
