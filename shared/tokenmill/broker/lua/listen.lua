#!lua flags=allow-oom
-- Says that a stream has subscribed to a job's log. ARGV: the job.
-- include pool
-- include news

if redis.call('HDEL', key('job', ARGV[1]), 'unheard') == 1 then
  tell_worker(read_job(ARGV[1], 'status', 'worker'))
end
