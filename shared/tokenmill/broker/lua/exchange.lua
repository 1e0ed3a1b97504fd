#!lua flags=allow-oom
-- A worker's one round trip a step: renew, write, hand back and claim. It runs at the memory
-- limit too, since accepted work is never dropped. ARGV: consumer.py's request, as JSON.
-- Returns: the jobs that the worker no longer holds, its new claims, and the milliseconds until
-- the next worker's leases run out.
-- include pool
-- include lifecycle
-- include claim
-- include quota

local request = cjson.decode(ARGV[1])
local worker = request.worker

local function save_progress(job, generated_tokens, finished_choices, needed_tokens)
  local hash = key('job', job.id)
  redis.call('HSET', hash, 'length', job.length, 'mark', job.mark,
    'generated_tokens', generated_tokens, 'finished_choices', finished_choices,
    unpack(needed_tokens == cjson.null and {}
      or {'needed_tokens', needed_tokens, 'needed_at', generated_tokens}))
  if job.metered_tenant then charge(job.metered_tenant, generated_tokens - job.generated_tokens) end
  local before = job.generated_tokens + job.finished_choices
  if job.progressed == '0' and generated_tokens + finished_choices > before then
    redis.call('HSET', hash, 'progressed', 1, 'strikes', 0, 'affinity', request.bound_affinity)
    redis.call('HSETNX', hash, 'first_token_ms', now_ms)
  end
end

-- Returns the job if the worker still holds it afterwards.
local function write(id, lease, length_before, events, generated_tokens, finished_choices, ending,
    hands_back, needed_tokens, is_cut_short)
  local job = read_job(id, 'lease', 'lane', 'entry', 'length', 'mark', 'progressed',
    'generated_tokens', 'finished_choices', 'metered_tenant')
  if job.lease ~= lease then return nil end
  -- Above 0, the reply to an earlier try was lost. Below 0, the store has lost the log's tail.
  local repeats = job.length - length_before
  if repeats < 0 then return hand_back(id) end
  if #events > repeats then
    for i = repeats + 1, #events do append(job, events[i]) end
    save_progress(job, generated_tokens, finished_choices, needed_tokens)
  end
  if ending ~= cjson.null then return end_job(id, ending[1], ending[2], ending[3], is_cut_short) end
  if hands_back then return hand_back(id) end
  return job
end

local is_new = redis.call('ZADD', key('heartbeats'), now_ms + request.lease_ms, worker) == 1
local reconcile = is_new or request.reconcile or request.leaving
if reconcile then create_queues() end
if request.report ~= '' then redis.call('HSET', key('workers'), worker, request.report) end

local gone, held_entries = {}, {}
for _, each in ipairs(request.writes) do
  local id = each[1]
  -- Scripts do not roll back, so one job's fault must not stop the others' writes.
  local ok, job = pcall(write, unpack(each))
  if not ok then
    pcall(end_job, id, 'failed', 'store_error', 'The store could not extend the log of this job.')
  end
  if ok and job then
    held_entries[job.lane .. job.entry] = true
  else
    gone[#gone + 1] = id
  end
end

if request.leaving then
  remove_worker(worker, hand_back)
  return {gone, {}, 0}
end
if reconcile then
  -- What the worker did not list, it has given up, or it never heard of the claim.
  for _, id in ipairs(jobs_of(worker, held_entries)) do hand_back(id) end
  expire_overdue_jobs(64)
end
if request.reap then reap_silent_workers() end

local claims, has_suspect = claim(request)
redis.call('ZADD', key('room'), has_suspect and 0 or request.room[#LANES].sequences, worker)

local next_expiry = redis.call('ZRANGE', key('heartbeats'), 0, 0, 'WITHSCORES')[2]
return {gone, claims, (next_expiry or now_ms) - now_ms}
