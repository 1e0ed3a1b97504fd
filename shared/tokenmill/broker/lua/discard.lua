#!lua flags=allow-oom
-- Ends jobs and removes every trace of them. They must be unlisted and have no idempotency key.
-- ARGV: the jobs.
-- include pool
-- include lifecycle

for _, id in ipairs(ARGV) do
  if redis.call('EXISTS', key('job', id)) == 1 then
    end_job(id, 'cancelled', 'cancelled', 'The job was cancelled.')
    redis.call('ZREM', key('retained'), retained_entry(id))
    redis.call('DEL', key('job', id), key('log', id))
  end
end
