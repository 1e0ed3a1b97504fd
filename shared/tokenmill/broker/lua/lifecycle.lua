-- The steps of a job's life. A queued job changes state through these and in no other way.
-- include outbox
-- include queues
-- include news
-- include accounting

-- Adds the entry whose last event is number `last`. Returns how many connections listen.
local function publish(id, last, entry)
  local log = key('log', id)
  redis.call('XADD', log, '0-' .. last, 'e', entry)
  return redis.call('SPUBLISH', log, last .. ' ' .. entry)
end

-- `job` holds id, length and mark, which the caller saves afterwards. log.py has the same rule
-- for a mark, by which a worker makes its entries and a reader checks them.
local function append(job, event)
  job.length = job.length + 1
  job.mark = string.sub(redis.sha1hex(job.mark .. event), 1, 8)
  publish(job.id, job.length, job.mark .. event)
end

-- The entry of `retained` has to outlive the job's hash, so it says what else to remove.
-- `job` holds id, tenant and idempotency_key, here and below.
local function retained_entry(job)
  return table.concat({job.id, job.idempotency_key, job.tenant}, ' ')
end

local function retain(job, milliseconds)
  redis.call('ZADD', key('retained'), now_ms + milliseconds, retained_entry(job))
  redis.call('PEXPIREAT', key('job', job.id), now_ms + milliseconds)
  redis.call('PEXPIREAT', key('log', job.id), now_ms + milliseconds)
end

-- In the words that the job's submitter chose: see Announcement in jobs.py.
local function announce_ending(job, status, is_cut_short)
  local words = job.announcement and cjson.decode(job.announcement) or format_1.announcement(job)
  if status == 'completed' and is_cut_short == nil then
    is_cut_short = format_1.is_cut_short(job)
  end
  local outcome = status == 'completed' and is_cut_short and words.outcomes.cut_short
    or words.outcomes[status] or status
  announce(job.tenant, job.announced_as .. '.' .. outcome, words.id_prefix .. string.sub(job.id, 5))
end

-- A job that completes was sound, so the faults that others had in it were their own.
local function tell_faulty_workers(job)
  for worker in string.gmatch(job.affinity, ';not=([^;]*)') do
    if worker ~= job.worker then redis.call('SPUBLISH', key('wake', worker), job.id) end
  end
end

-- The only ending: it revokes the lease, appends the last event, leaves the queue, counts the
-- usage and writes the webhook's event. `write` is the worker's, if the ending is its own.
local function end_job(id, status, code, message, write)
  redis.call('ZREM', key('deadlines'), id)
  local job = read_job(id, 'status', 'affinity', 'lane', 'tenant', 'entry', 'length', 'mark',
    'retention_ms', 'announced_as', 'announcement', 'worker', 'ended_record', 'idempotency_key',
    'created_ms', 'prompt_tokens', 'cached_tokens', 'generated_tokens')
  if job.status ~= 'queued' and job.status ~= 'in_progress' then return end
  -- The job ends even if its record or its log is beyond use.
  pcall(count_ending, job, status)
  if not write then pcall(note_ending, job, status, code) end
  if job.status == 'queued' then leave_line(job) end
  redis.call('XACK', key('queue', job.lane), GROUP, job.entry)
  redis.call('XDEL', key('queue', job.lane), job.entry)
  redis.call('SREM', key('unfinished', job.tenant), id)
  redis.call('HDEL', key('job', id), 'lease', 'ended_record', 'unheard', 'prefixes')
  if job.ended_record then redis.call('HSET', key('job', id), 'record', job.ended_record) end
  if status == 'completed' then tell_faulty_workers(job) end
  if status == 'cancelled' or status == 'expired' then tell_worker(job) end
  if job.announced_as then announce_ending(job, status, write and write.is_cut_short) end
  pcall(append, job, cjson.encode({'e', status, code, message, now_ms}))
  redis.call('HSET', key('job', id), 'status', status, 'ended_ms', now_ms, 'error_code', code,
    'error_message', message, 'length', job.length, 'mark', job.mark)
  retain(job, job.retention_ms)
end

-- Takes a job from its worker and lets it wait for the next.
local function hand_back(id)
  local job = read_job(id, 'entry', unpack(LINE_FIELDS))
  redis.call('XACK', key('queue', job.lane), GROUP, job.entry)
  redis.call('HDEL', key('job', id), 'lease', 'worker')
  redis.call('HSET', key('job', id), 'status', 'queued')
  offer(job)
end

-- The ids of the jobs that the consumer group has a worker down for, less those in `except`.
local function jobs_of(worker, except)
  local ids = {}
  for _, lane in ipairs(LANES) do
    local queue = key('queue', lane)
    for _, pending in ipairs(redis.call('XPENDING', queue, GROUP, '-', '+', 1000000, worker)) do
      local entry = pending[1]
      if not except[lane .. entry] then
        local found = redis.call('XRANGE', queue, entry, entry)[1]
        if found and redis.call('EXISTS', key('job', found[2][2])) == 1 then
          ids[#ids + 1] = found[2][2]
        else -- evicted, or deleted by hand
          redis.call('XACK', queue, GROUP, entry)
          redis.call('XDEL', queue, entry)
        end
      end
    end
  end
  return ids
end

-- Removes a worker, after passing each of its jobs to `release`.
local function remove_worker(worker, release)
  redis.call('ZREM', key('room'), worker)
  forget_worker(worker)
  for _, id in ipairs(jobs_of(worker, {})) do release(id) end
  for _, lane in ipairs(LANES) do
    redis.call('XGROUP', 'DELCONSUMER', key('queue', lane), GROUP, worker)
  end
  redis.call('ZREM', key('heartbeats'), worker)
end

-- A lost worker counts against a job only if the job made no progress with it. A suspect is also
-- excused until every other job on the worker has shown that it is sound.
local function recover(id)
  local job = read_job(id, 'progressed', 'excused', 'max_attempts')
  local is_blamed = job.progressed == '0' and job.excused == '0'
  local strikes = redis.call('HINCRBY', key('job', id), 'strikes', is_blamed and 1 or 0)
  redis.call('HINCRBY', key('job', id), 'failovers', 1)
  if not is_blamed or strikes < tonumber(job.max_attempts) then return hand_back(id) end
  end_job(id, 'failed', 'attempts_exhausted', strikes .. ' workers in a row died, hung or had a '
    .. 'fault in this job before it got a token. On the last, it was the only such job.')
end

local function lose_worker(worker)
  count('lost_workers')
  remove_worker(worker, recover)
end

local function reap_silent_workers()
  for _, worker in ipairs(redis.call('ZRANGE', key('heartbeats'), 0, now_ms, 'BYSCORE',
      'LIMIT', 0, 8)) do
    lose_worker(worker)
  end
end

local function expire(id)
  end_job(id, 'expired', 'deadline_exceeded', 'The job did not finish before its deadline.')
end

-- Ends up to `limit` overdue jobs, and returns how many.
local function expire_overdue_jobs(limit)
  local ids = redis.call('ZRANGE', key('deadlines'), 0, now_ms, 'BYSCORE', 'LIMIT', 0, limit)
  for _, id in ipairs(ids) do expire(id) end
  return #ids
end
