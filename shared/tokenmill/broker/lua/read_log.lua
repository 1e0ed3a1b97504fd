#!lua flags=no-writes
-- ARGV: the job, how many events to skip, and the bytes after which to stop.
-- Returns: the job's status, the length of its log, the entries, the number of their last event,
-- and 1 if its worker believes that nobody listens. Nothing if the job is unknown.
-- include pool
-- include entries

local job = read_job(ARGV[1], 'status', 'length', 'unheard')
if not job.status then return false end

local length = tonumber(job.length)
local entries, last = read_entries(job.id, tonumber(ARGV[2]), length, tonumber(ARGV[3]))
return {job.status, length, entries, last, job.unheard and 1 or 0}
