#!lua flags=allow-oom
-- Cancels a job that has not ended. ARGV: the job, and '1' to delete it as well.
-- include pool
-- include lifecycle

local id = ARGV[1]
local tenant = read_job(id, 'tenant').tenant
if not tenant then return end

end_job(id, 'cancelled', 'cancelled', 'The job was cancelled.')
if ARGV[2] == '1' then
  redis.call('ZREM', key('listing', tenant), id)
  retain(id, 0)
  redis.call('DEL', key('job', id), key('log', id))
end
