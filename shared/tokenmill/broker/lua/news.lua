-- A worker may write a job only once a second, and so has to be told to ask about it sooner.

-- `job` holds id, status and worker.
local function tell_worker(job)
  if job.status == 'in_progress' then
    redis.call('SPUBLISH', key('wake', job.worker), '?' .. job.id)
  end
end
