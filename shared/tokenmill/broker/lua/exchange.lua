#!lua flags=allow-oom
-- A worker's one round trip a step: renew, write, hand back and claim. It runs at the memory
-- limit too, since accepted work is never dropped. ARGV: consumer.py's request, as JSON.
-- Returns: the jobs that the worker no longer holds, its new claims, the milliseconds until it
-- should call again, which is when the next worker's leases run out, and whether it has left.
-- include pool
-- include lifecycle
-- include claim
-- include quota

local request = cjson.decode(ARGV[1])
local worker, profile = request.identity.id, profile_of(request.identity)
request.worker, request.profile = worker, profile
profile.stays, profile.is_finishing = not request.draining, request.finishing

local function given(value)
  if value ~= cjson.null then return value end
end

local function read_write(write)
  return {id = write[1], lease = write[2], length_before = write[3], events = write[4],
    generated_tokens = write[5], finished_choices = write[6], ending = given(write[7]),
    hands_back = write[8], needed_tokens = given(write[9]), is_cut_short = write[10],
    context_tokens = given(write[11]), cause = given(write[12]), lacks = write[13]}
end

local function change_affinity(id, change, ...)
  redis.call('HSET', key('job', id), 'affinity', change(read_job(id, 'affinity').affinity, ...))
end

local function save_progress(job, write)
  local hash, generated_tokens = key('job', job.id), write.generated_tokens
  redis.call('HSET', hash, 'length', job.length, 'mark', job.mark,
    'generated_tokens', generated_tokens, 'finished_choices', write.finished_choices,
    'context_tokens', write.context_tokens or 0,
    unpack(write.needed_tokens
      and {'needed_tokens', write.needed_tokens, 'needed_at', generated_tokens} or {}))
  if job.metered_tenant then charge(job.metered_tenant, generated_tokens - job.generated_tokens) end
  if job.progressed == '1' then return end
  change_affinity(job.id, with_weights, profile.weights)
  if generated_tokens + write.finished_choices > job.generated_tokens + job.finished_choices then
    redis.call('HSET', hash, 'progressed', 1, 'strikes', 0)
    redis.call('HSETNX', hash, 'first_token_ms', now_ms)
  end
end

-- Notes why the job is handed back, so that it goes to a worker that can do better.
local function note_cause(write)
  local hash = key('job', write.id)
  if write.context_tokens then redis.call('HSET', hash, 'context_tokens', write.context_tokens) end
  for _, feature in ipairs(write.lacks) do change_affinity(write.id, with_term, feature) end
  if write.cause ~= 'fault' then return end
  redis.call('HINCRBY', hash, 'strikes', 1)
  -- A token clears the strikes, but may be that of another choice than the one that always fails.
  redis.call('HINCRBY', hash, 'faults', 1)
  if not is_left_to_release_1(needs_of(write.id), worker) then
    change_affinity(write.id, with_term, 'not=' .. worker)
  end
end

-- Hands back a job that has filled this worker's context, if a larger worker can go on with it.
local function move_to_larger_worker(id)
  local needs = needs_of(id)
  needs.context = profile.max_model_len + 1
  if not find_worker(function(peer) return serves(peer, needs) end) then return false end
  redis.call('HSET', key('job', id), 'context_tokens', needs.context)
  hand_back(id)
  return true
end

-- Returns the job if the worker still holds it afterwards.
local function apply(write)
  local id, ending = write.id, write.ending
  local job = read_job(id, 'lease', 'lane', 'entry', 'length', 'mark', 'progressed',
    'generated_tokens', 'finished_choices', 'metered_tenant')
  if job.lease ~= write.lease then return nil end
  -- Above 0, the reply to an earlier try was lost. Below 0, the store has lost the log's tail.
  local repeats = job.length - write.length_before
  if repeats < 0 then return hand_back(id) end
  if #write.events > repeats then
    for i = repeats + 1, #write.events do append(job, write.events[i]) end
    save_progress(job, write)
  end
  if ending then return end_job(id, ending[1], ending[2], ending[3], write.is_cut_short) end
  if write.hands_back then
    note_cause(write)
    return hand_back(id)
  end
  if write.cause == 'outgrown' and move_to_larger_worker(id) then return nil end
  if request.draining and request.reconcile and not must_finish(needs_of(id), request.finishing) then
    return hand_back(id)
  end
  return job
end

local is_new = redis.call('ZADD', key('heartbeats'), now_ms + request.lease_ms, worker) == 1
local reconcile = is_new or request.reconcile or request.leaving
if reconcile then create_queues() end
if request.report ~= '' then redis.call('HSET', key('workers'), worker, request.report) end
if request.draining then redis.call('ZREM', key('room'), worker) end

local gone, held_entries = {}, {}
for _, each in ipairs(request.writes) do
  local id = each[1]
  -- Scripts do not roll back, so one job's fault must not stop the others' writes.
  local ok, job = pcall(apply, read_write(each))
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
  remove_worker(worker, request.lost and recover or hand_back)
  return {gone, {}, 0, 1}
end
if reconcile then
  -- What the worker did not list, it has given up, or it never heard of the claim.
  for _, id in ipairs(jobs_of(worker, held_entries)) do hand_back(id) end
  expire_overdue_jobs(64)
end
if request.reap then reap_silent_workers() end

local claims, is_full, left_out = claim(request)
if not request.draining then
  local places = request.room[#LANES].sequences
  local had_room = left_out and tonumber(redis.call('ZSCORE', key('room'), worker) or 0) > 0
  redis.call('ZADD', key('room'), is_full and math.min(places, 0) or places, worker)
  -- It may have been woken for that job, so another is woken in its place.
  if had_room then wake_worker(needs_of(left_out.id), 0) end
end
-- In this same step, or a job might yet be left to a worker that is about to exit.
local has_left = request.draining and #claims == 0 and not next(held_entries)
  and not has_jobs_waiting(request)
if has_left then remove_worker(worker, hand_back) end

local next_expiry = redis.call('ZRANGE', key('heartbeats'), 0, 0, 'WITHSCORES')[2]
return {gone, claims, clearances > 0 and (next_expiry or now_ms) - now_ms or 0,
  has_left and 1 or 0}
