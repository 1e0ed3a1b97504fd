-- What a worker has for one job: its new events, and perhaps its ending or its hand-back.

local BRIEF_FIELDS = 7

local function change_affinity(id, change, ...)
  redis.call('HSET', key('job', id), 'affinity', change(read_job(id, 'affinity').affinity, ...))
end

-- The tokens that this script has logged: for tenants' limits, and by lane for their shares.
local metered, served = {}, {}

-- Nothing for a lane in which no job waits.
local function served_in(lane)
  if served[lane] == nil then
    served[lane] = redis.call('EXISTS', key('waiting', lane)) == 1 and {}
  end
  return served[lane]
end

-- A claim has counted the `prepaid_tokens` ahead, and a job that ends gives back what it left.
local function count_tokens(job, generated_tokens, has_ended)
  local tenant, shares = job.metered_tenant, served_in(job.lane)
  if tenant then
    metered[tenant] = (metered[tenant] or 0) + generated_tokens - job.generated_tokens
  end
  if not shares then return end
  local before = tonumber(job.counted_tokens or job.generated_tokens)
  local more = read_job(job.id, 'tenant', 'prepaid_tokens')
  local prepaid = tonumber(more.prepaid_tokens) or 0
  local tokens = math.max(generated_tokens, has_ended and 0 or prepaid) - math.max(before, prepaid)
  shares[more.tenant] = (shares[more.tenant] or 0) + tokens
end

local function save_counts()
  for tenant, tokens in pairs(metered) do charge(tenant, tokens) end
  for _, lane in ipairs(LANES) do
    if next(served[lane] or {}) and redis.call('EXISTS', key('waiting', lane)) == 1 then
      for tenant, tokens in pairs(served[lane]) do serve(lane, tenant, tokens) end
    end
  end
end

-- Appends the events, one a line, but for the first `repeats`.
local function extend_log(job, write, events, repeats)
  local start = 1
  for _ = 1, repeats do start = string.find(events, '\n', start, true) + 1 end
  if repeats > 0 then events = string.sub(events, start) end
  if write.mark == '' then
    for event in string.gmatch(events, '[^\n]+') do append(job, event) end
    return
  end
  job.length, job.mark = write.length_after, write.mark
  if publish(job.id, job.length, job.mark .. events) == 0 and not job.unheard then
    job.unheard = true
    redis.call('HSET', key('job', job.id), 'unheard', '1')
  end
end

local function needs_in(write)
  local fields = write.needed_tokens
    and {'needed_tokens', write.needed_tokens, 'needed_at', write.generated_tokens} or {}
  if write.context_tokens then
    fields[#fields + 1], fields[#fields + 2] = 'context_tokens', write.context_tokens
  end
  return fields
end

local function save_progress(job, write, profile)
  local hash, generated_tokens = key('job', job.id), write.generated_tokens
  local before = job.progressed ~= '1'
    and read_job(job.id, 'affinity', 'finished_choices', 'first_token_ms')
  redis.call('HSET', hash, 'length', write.length_after, 'mark', job.mark,
    'generated_tokens', generated_tokens, 'finished_choices', write.finished_choices,
    'counted_tokens', generated_tokens, unpack(needs_in(write)))
  if not before then return end
  local affinity = with_weights(before.affinity, profile.weights)
  if write.mark ~= '' then affinity = with_term(affinity, PACKED_LOG) end
  local has_progressed = generated_tokens + write.finished_choices
    > job.generated_tokens + before.finished_choices
  redis.call('HSET', hash, 'affinity', affinity, unpack(has_progressed and
    {'progressed', '1', 'strikes', '0', 'first_token_ms', before.first_token_ms or now_ms} or {}))
end

-- Notes why the job is handed back, so that it goes to a worker that can do better.
local function note_cause(write, worker)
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
local function move_to_larger_worker(id, profile)
  local needs = needs_of(id)
  needs.context = profile.max_model_len + 1
  if not find_worker(function(peer) return serves(peer, needs) end) then return false end
  redis.call('HSET', key('job', id), 'context_tokens', needs.context)
  hand_back(id)
  return true
end

-- Returns the job if the worker still holds it afterwards.
local function apply(request, write, events)
  local id, ending = write.id, write.ending
  local job = read_job(id, 'lease', 'lane', 'entry', 'length', 'mark', 'progressed',
    'generated_tokens', 'counted_tokens', 'metered_tenant', 'unheard')
  if job.lease ~= write.lease then return nil end
  -- Above 0, the reply to an earlier try was lost. Below 0, the store has lost the log's tail.
  local repeats = job.length - write.length_before
  if repeats < 0 then return hand_back(id) end
  local is_new = write.length_after - job.length > 0
  if is_new then extend_log(job, write, events, repeats) end
  -- After brief writes there is something to save with no new event.
  local has_news = is_new or job.progressed == '1' and write.length_after == job.length
    and job.counted_tokens ~= write.generated_tokens
  if has_news then save_progress(job, write, request.profile) end
  if write.cached_tokens and write.length_after - job.length >= 0 then
    redis.call('HSET', key('job', id), 'cached_tokens', write.cached_tokens)
  end
  if has_news or ending then
    count_tokens(job, math.max(write.generated_tokens, job.generated_tokens), ending)
  end
  if ending then return end_job(id, ending[1], ending[2], ending[3], write) end
  if write.hands_back then
    note_cause(write, request.worker)
    return hand_back(id)
  end
  if write.cause == 'outgrown' and move_to_larger_worker(id, request.profile) then return nil end
  if request.draining and request.reconcile and not write.is_partial
      and not must_finish(needs_of(id), request.finishing) then
    return hand_back(id)
  end
  return job
end

-- Most writes only add to a stream between two heartbeats, which bring the rest of its hash up to
-- date. Returns how many connections listen, or nothing if the write needs all of `apply`.
local function apply_briefly(events, id, lease, length_before, length_after, mark, tokens, finishes)
  local hash = key('job', id)
  local job = redis.call('HMGET', hash, 'lease', 'length', 'metered_tenant')
  if job[1] ~= lease or job[2] ~= length_before or job[3] then return end
  local listeners = publish(id, length_after, mark .. events)
  redis.call('HSET', hash, 'length', length_after, 'mark', mark, 'generated_tokens', tokens,
    'finished_choices', finishes)
  if listeners == 0 then redis.call('HSET', hash, 'unheard', '1') end
  return listeners
end

-- consumer.py has the form. Counts come as text, which is how they are stored.
local function read_write(fields)
  local write = fields[10] or {}
  write.id, write.lease, write.length_before, write.length_after, write.mark,
    write.generated_tokens, write.finished_choices, write.needed_tokens, write.context_tokens
    = unpack(fields, 1, 9)
  return write
end

-- Returns the jobs that the worker no longer holds, those that nobody listens to, and the queue
-- entries of those that it still holds. A call that needs the last has no brief writes.
local function apply_writes(request)
  local gone, unheard, held_entries = {}, {}, {}
  for i, fields in ipairs(request.writes) do
    local id, ok, listeners, job = fields[1], true, nil, nil
    -- Scripts do not roll back, so one job's fault must not stop the others' writes.
    if #fields == BRIEF_FIELDS then
      ok, listeners = pcall(apply_briefly, ARGV[i + 1], unpack(fields))
    end
    if ok and not listeners then
      ok, job = pcall(apply, request, read_write(fields), ARGV[i + 1])
    end
    if not ok then
      pcall(end_job, id, 'failed', 'store_error', 'The store could not extend the log of this job.')
      gone[#gone + 1] = id
    elseif listeners then
      if listeners == 0 then unheard[#unheard + 1] = id end
    elseif job then
      held_entries[job.lane .. job.entry] = true
      if job.unheard then unheard[#unheard + 1] = id end
    else
      gone[#gone + 1] = id
    end
  end
  save_counts()
  return gone, unheard, held_entries
end
