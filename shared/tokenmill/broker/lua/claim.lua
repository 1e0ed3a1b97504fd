-- Chooses the jobs that a worker takes next: by lane, then by tenant in turn, then by age.

-- A lane that a worker does not run at all gets a job in after this many claims from above it.
local PATIENCE = {background = 8, batch = 16}

-- How many dead jobs one call may clear from the lines. The sweep does the rest.
local clearances = 64

-- The first job in a lane that this worker may run. One that has logged tokens is bound to the
-- weights that made them, and goes ahead of those that have not begun.
local function first_in_line(request, lane)
  for _, affinity in ipairs({request.bound_affinity, request.fingerprint}) do
    while clearances > 0 do
      local tenant = redis.call('ZRANGE', key('turns', affinity, lane), 0, 0)[1]
      if not tenant then break end
      local id = redis.call('ZRANGE', key('line', affinity, lane, tenant), 0, 0)[1]
      local job = read_job(id or '', 'affinity', 'lane', 'tenant', 'entry', 'deadline_ms',
        'choices', 'finished_choices', 'generated_tokens', 'needed_tokens', 'needed_at',
        'most_tokens', 'strikes', 'max_attempts')
      if not job.lane then -- evicted, or deleted by hand
        leave_line({id = job.id, affinity = affinity, lane = lane, tenant = tenant})
      elseif tonumber(job.deadline_ms) <= now_ms then
        expire(id)
      else
        return job
      end
      clearances = clearances - 1
    end
  end
end

-- Returns the next job, the priority that it runs at, and the lanes that it passes over.
local function choose(request)
  local chosen, priority, passed_over = nil, nil, {}
  for rank, lane in ipairs(LANES) do
    local job = not (chosen and request.room[rank].in_use) and first_in_line(request, lane)
    if job and not chosen then
      chosen, priority = job, rank
    elseif job then
      if tonumber(redis.call('HGET', key('passed-over'), lane) or 0) >= PATIENCE[lane] then
        return job, priority, {}
      end
      passed_over[#passed_over + 1] = lane
    end
  end
  return chosen, priority, passed_over
end

local function has_larger_peer(request, job)
  for _, peer in ipairs(worker_reports()) do
    local may_run = job.affinity == peer.fingerprint
      or job.affinity == peer.fingerprint .. '+' .. peer.weights
    if may_run and peer.kv_cache_tokens > request.capacity.tokens then return true end
  end
end

-- Takes the whole job out of the worker's room, if what it needs is free. The worker decides what
-- the job really counts for, and asks again at once if that is less.
local function make_room(request, job, priority)
  local capacity, room = request.capacity, request.room[priority]
  local is_current = job.needed_at == job.generated_tokens
  local needed = is_current and tonumber(job.needed_tokens) or format_1.needed_tokens(job)
  if room.sequences <= 0 or room.tokens < math.min(needed, capacity.tokens) then return false end
  -- A job that may not fit at all is left to the largest worker, which runs it or says why not.
  if needed > capacity.tokens and has_larger_peer(request, job) then return false end
  for rank, each in ipairs(request.room) do
    each.sequences = each.sequences - (job.choices - job.finished_choices)
    each.tokens = each.tokens - math.max(needed, job.most_tokens)
    each.in_use = each.in_use or LANES[rank] == job.lane
  end
  return true
end

local function take(request, job, turn, priority, is_suspect)
  leave_line(job)
  redis.call('ZADD', key('turns', job.affinity, job.lane), 'XX', now_us + turn, job.tenant)
  redis.call('HDEL', key('passed-over'), job.lane)
  redis.call('XCLAIM', key('queue', job.lane), GROUP, request.worker, 0, job.entry,
    'FORCE', 'JUSTID')
  local hash = key('job', job.id)
  redis.call('HSET', hash, 'status', 'in_progress', 'lease', request.new_lease,
    'worker', request.worker, 'progressed', 0, 'excused', is_suspect and 1 or 0)
  redis.call('HSETNX', hash, 'started_ms', now_ms)
  -- Only the loss of a worker starts a new attempt; a job that was handed back continues its own.
  local state = read_job(job.id, 'record', 'length', 'failovers', 'attempts')
  redis.call('HSET', hash, 'attempts', state.failovers + 1)
  local failed_over = state.attempts ~= '0' and state.failovers + 1 > tonumber(state.attempts)
  return {job.id, state.record, read_short_log(job.id, state.length), tonumber(state.length),
    priority - 1, is_suspect and 1 or 0, failed_over and 1 or 0}
end

-- Returns the claims. A suspect, a job on its last attempt, is only ever claimed on its own.
local function claim(request)
  local claims = {}
  while request.room[1].sequences > 0 do
    local job, priority, passed_over = choose(request)
    if not job then return claims end
    local is_suspect = job.strikes + 1 >= tonumber(job.max_attempts)
    if is_suspect and #claims > 0 or not make_room(request, job, priority) then return claims end
    for _, lane in ipairs(passed_over) do redis.call('HINCRBY', key('passed-over'), lane, 1) end
    claims[#claims + 1] = take(request, job, #claims + 1, priority, is_suspect)
    if is_suspect then return claims, true end
  end
  return claims
end
