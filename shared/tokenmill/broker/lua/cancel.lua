#!lua flags=allow-oom
-- Cancels a job that has not ended. ARGV: the job, and '1' to delete it as well.
-- include pool
-- include lifecycle

local id = ARGV[1]
local job = read_job(id, 'tenant', 'idempotency_key')
if not job.tenant then return end

end_job(id, 'cancelled', 'cancelled', 'The job was cancelled.')
if ARGV[2] == '1' then
  redis.call('ZREM', key('listing', job.tenant), id)
  retain(job, 0)
  redis.call('DEL', key('job', id), key('log', id))
end
