-- Chooses the jobs that a worker takes next: by lane, then by tenant in turn, then by age.

-- A lane that a worker does not run at all gets a job in after this many claims from above it.
local PATIENCE = {background = 8, batch = 16}

-- How many jobs one call may clear from the heads of the lines. It is called again for the rest.
local clearances = 64

-- The lines of a lane that this worker may take from: those of begun jobs, and the others.
local function open_lines(request, lane)
  if not request.lines[lane] then
    local worker, begun, new = request.profile, {}, {}
    if redis.call('EXISTS', key('waiting', lane)) == 1 then
      local lines, plain = read_lines(lane), worker.exact_fingerprint
      -- Release 1 does not list the lines that it fills.
      for _, affinity in ipairs({plain, with_weights(plain, worker.weights)}) do
        lines[affinity] = lines[affinity] or parse_needs(affinity)
      end
      for affinity, needs in pairs(lines) do
        if may_take(worker, needs) then (needs.weights and begun or new)[affinity] = needs end
      end
    end
    request.lines[lane] = {begun, new}
  end
  return request.lines[lane]
end

-- Moves a job that is too long for this worker to a line that only larger ones look at.
local function step_aside(request, job, lines)
  if is_left_to_release_1(needs_of(job.id), request.worker) then
    lines[job.affinity] = nil
  else
    change_line(job, with_context(job.affinity, request.profile.max_model_len + 1))
  end
end

-- The first job in a lane that this worker may run. Those that have begun go ahead.
local function first_in_line(request, lane)
  for _, lines in ipairs(open_lines(request, lane)) do
    while clearances > 0 do
      local head = head_of(lines, lane)
      if not head then break end
      local job = read_job(head.id, 'affinity', 'lane', 'tenant', 'entry', 'deadline_ms',
        'choices', 'finished_choices', 'generated_tokens', 'needed_tokens', 'needed_at',
        'most_tokens', 'context_tokens', 'strikes', 'max_attempts')
      if not job.lane then -- evicted, or deleted by hand
        leave_line(head)
      elseif tonumber(job.deadline_ms) <= now_ms then
        expire(job.id)
      elseif (tonumber(job.context_tokens) or format_1.context_tokens(job))
          > request.profile.max_model_len then
        step_aside(request, job, lines)
      else
        job.is_suspect = job.strikes + 1 >= tonumber(job.max_attempts)
        return job
      end
      clearances = clearances - 1
    end
  end
end

-- Whatever room the worker has just now.
local function has_jobs_waiting(request)
  for _, lane in ipairs(LANES) do
    if first_in_line(request, lane) then return true end
  end
  return clearances == 0
end

-- Whether a job of a starving lane now runs at `priority`. A suspect displaces no higher lane.
local function is_promoted(request, job, rank, priority)
  for above = priority + 1, rank - 1 do
    if job.is_suspect and request.room[above].in_use then return false end
  end
  return tonumber(redis.call('HGET', key('passed-over'), job.lane) or 0) >= PATIENCE[job.lane]
end

-- Returns the next job, the priority that it runs at, and the lanes that it passes over.
local function choose(request)
  local chosen, priority, passed_over = nil, nil, {}
  for rank, lane in ipairs(LANES) do
    local job = not (chosen and request.room[rank].in_use) and first_in_line(request, lane)
    if job and not chosen then
      chosen, priority = job, rank
    elseif job then
      if is_promoted(request, job, rank, priority) then return job, priority, {} end
      passed_over[#passed_over + 1] = lane
    end
  end
  return chosen, priority, passed_over
end

-- Takes the whole job out of the worker's room, if what it needs is free. The worker decides what
-- the job really counts for, and asks again at once if that is less.
local function make_room(request, job, priority)
  local capacity, room = request.capacity, request.room[priority]
  local is_current = job.needed_at == job.generated_tokens
  local needed = is_current and tonumber(job.needed_tokens) or format_1.needed_tokens(job)
  local tokens = room.tokens - (job.is_suspect and room.overbooked_tokens or 0)
  if room.sequences <= 0 or tokens < math.min(needed, capacity.tokens) then return false end
  for rank, each in ipairs(request.room) do
    each.sequences = each.sequences - (job.choices - job.finished_choices)
    each.tokens = each.tokens - math.max(needed, job.most_tokens)
    each.in_use = each.in_use or LANES[rank] == job.lane
  end
  return true
end

local function take(request, job, turn, priority)
  leave_line(job)
  for _, lines in ipairs(open_lines(request, job.lane)) do
    for affinity in pairs(lines[job.affinity] and lines or {}) do
      redis.call('ZADD', key('turns', affinity, job.lane), 'XX', now_us + turn, job.tenant)
    end
  end
  redis.call('HDEL', key('passed-over'), job.lane)
  redis.call('XCLAIM', key('queue', job.lane), GROUP, request.worker, 0, job.entry,
    'FORCE', 'JUSTID')
  local hash = key('job', job.id)
  redis.call('HSET', hash, 'status', 'in_progress', 'lease', request.new_lease,
    'worker', request.worker, 'progressed', 0, 'excused', job.is_suspect and 1 or 0)
  redis.call('HSETNX', hash, 'started_ms', now_ms)
  -- Only the loss of a worker starts a new attempt; a job that was handed back continues its own.
  local state = read_job(job.id, 'record', 'length', 'failovers', 'attempts', 'faults')
  redis.call('HSET', hash, 'attempts', state.failovers + 1)
  local failed_over = state.attempts ~= '0' and state.failovers + 1 > tonumber(state.attempts)
  local is_out_of_faults = (state.faults or 0) + 1 >= tonumber(job.max_attempts)
  return {job.id, state.record, read_short_log(job.id, state.length), tonumber(state.length),
    priority - 1, job.is_suspect and 1 or 0, failed_over and 1 or 0, is_out_of_faults and 1 or 0}
end

-- Returns the claims, whether the worker is now full, and the job that it had no room for. A
-- suspect, a job on its last attempt, is only ever claimed on its own.
local function claim(request)
  local claims = {}
  request.lines = {}
  while request.room[1].sequences > 0 do
    local job, priority, passed_over = choose(request)
    if not job then return claims, false end
    if job.is_suspect and #claims > 0 then return claims, false end
    if not make_room(request, job, priority) then return claims, true, job end
    for _, lane in ipairs(passed_over) do redis.call('HINCRBY', key('passed-over'), lane, 1) end
    claims[#claims + 1] = take(request, job, #claims + 1, priority)
    if job.is_suspect then break end
  end
  return claims, true
end
