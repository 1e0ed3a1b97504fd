#!lua flags=no-writes
-- Reads a job in one call. ARGV: the job, and the fields of its state.
-- Returns: their values; and if it has completed, its record, its view and a short log's entries.
-- include pool
-- include entries

local state = redis.call('HMGET', key('job', ARGV[1]), unpack(ARGV, 2))
if read_job(ARGV[1], 'status').status ~= 'completed' then return {state} end
local job = read_job(ARGV[1], 'record', 'view', 'length')
return {state, job.record, job.view, (read_short_log(job.id, job.length, SHORT_LOG_BYTES))}
