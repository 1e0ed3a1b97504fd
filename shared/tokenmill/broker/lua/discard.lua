#!lua flags=allow-oom
-- Ends jobs and removes every trace of them. They must be unlisted and have no idempotency key.
-- ARGV: the jobs.
-- include pool
-- include lifecycle

for _, id in ipairs(ARGV) do
  local job = read_job(id, 'tenant', 'idempotency_key')
  if job.tenant then
    end_job(id, 'cancelled', 'cancelled', 'The job was cancelled.')
    redis.call('ZREM', key('retained'), retained_entry(job))
    redis.call('DEL', key('job', id), key('log', id))
  end
end
