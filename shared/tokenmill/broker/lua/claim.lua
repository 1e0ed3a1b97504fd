-- Chooses the jobs that a worker takes next: by lane, then by tenant's share, then by age.

-- A lane that a worker does not run at all gets a job in after this many claims from above it.
local PATIENCE = {background = 8, batch = 16}

-- What one call may do: jobs that it clears from the heads of the lines, and bytes that it claims.
local clearances, claimable_bytes = 64, 1024 * 1024

-- Whether the worker should call again at once for the rest.
local function has_more_to_do()
  return clearances <= 0 or claimable_bytes <= 0
end

local function rank_by_tokens(affinity, lane)
  local turns = key('turns', affinity, lane)
  for _, tenant in ipairs(format_1.tenants_in_turn(turns)) do
    redis.call('ZADD', turns, level_up(turns, lane, tenant), tenant)
  end
end

-- The lines of a lane that this worker may take from: those of begun jobs, and the others.
local function open_lines(request, lane)
  if not request.lines[lane] then
    local worker, begun, new = request.profile, {}, {}
    if redis.call('EXISTS', key('waiting', lane)) == 1 then
      local lines, plain = read_lines(lane), worker.exact_fingerprint
      -- Release 1 does not list the lines that it fills.
      for _, affinity in ipairs({plain, with_weights(plain, worker.weights)}) do
        if not lines[affinity] and redis.call('EXISTS', key('turns', affinity, lane)) == 1 then
          lines[affinity] = parse_needs(affinity)
        end
      end
      for affinity, needs in pairs(lines) do
        if may_take(worker, needs) then
          (needs.weights and begun or new)[affinity] = needs
          rank_by_tokens(affinity, lane)
        end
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

local function set_turn(lines, job, tokens)
  for affinity in pairs(lines) do
    redis.call('ZADD', key('turns', affinity, job.lane), 'XX', tokens, job.tenant)
  end
end

-- A tenant's place in a line does not count what its running jobs have generated since it got it.
local function least_served_head(lines, lane)
  while true do
    local head = head_of(lines, lane)
    local tokens = head and tokens_served(lane, head.tenant)
    if not head or tokens <= head.turn then return head end
    set_turn(lines, head, tokens)
  end
end

-- The first job in a lane that this worker may run. Those that have begun go ahead.
local function first_in_line(request, lane)
  for _, lines in ipairs(open_lines(request, lane)) do
    while clearances > 0 do
      local head = least_served_head(lines, lane)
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
        job.turn, job.lines = head.turn, lines
        return job
      end
      clearances = clearances - 1
    end
  end
end

local function has_waiting_jobs()
  return redis.call('EXISTS', keys_by_lane('waiting')) > 0
end

-- The most urgent job that waits for this worker, whatever room that has just now.
local function peek(request)
  for rank, lane in ipairs(has_waiting_jobs() and LANES or {}) do
    local job = first_in_line(request, lane)
    if job then
      job.rank = rank
      return job
    end
  end
end

-- The priority of its lane, the longest wait there in milliseconds, and its tenant.
local function describe_wait(job)
  local since = redis.call('ZRANGE', key('waiting', job.lane), 0, 0, 'WITHSCORES')[2]
  return {job.rank - 1, now_ms - (since or now_ms), job.tenant}
end

-- Whether a job of a starving lane now runs at `priority`. A suspect displaces no higher lane.
local function is_promoted(request, job, rank, priority, is_starving)
  for above = priority + 1, rank - 1 do
    if job.is_suspect and request.room[above].in_use then return false end
  end
  return is_starving or tonumber(redis.call('HGET', key('passed-over'), job.lane) or 0)
    >= PATIENCE[job.lane]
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
  local above = chosen and not request.room[priority].in_use and request.passed_over_by
  if above and above < priority and is_promoted(request, chosen, priority, above, true) then
    return chosen, above, {}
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

-- A job counts for its prompts and the start of its output when it is first claimed.
local function take_turn(job, is_first_claim)
  if is_first_claim and job.turn < format_1.LEAST_TURN then set_pace(job.lane, job.turn) end
  set_turn(job.lines, job, serve(job.lane, job.tenant, is_first_claim and job.most_tokens or 0))
end

-- A log that was begun with one event an entry stays so, since release 1 can go on with it.
local function may_pack(job, state)
  return state.log_format and state.length == '0' or has_term(job.affinity, PACKED_LOG)
end

-- Returns the fields of a Claim, without its lease.
local function take(request, job, priority)
  local hash, state = key('job', job.id), read_job(job.id, 'record', 'length', 'mark', 'failovers',
    'attempts', 'faults', 'started_ms', 'log_format', 'unheard', 'prefixes', 'retention_ms')
  if leave_line(job) then
    take_turn(job, state.attempts == '0')
    redis.call('HDEL', key('passed-over'), job.lane)
  end
  redis.call('XCLAIM', key('queue', job.lane), GROUP, request.worker, 0, job.entry,
    'FORCE', 'JUSTID')
  -- Only the loss of a worker starts a new attempt; a job that was handed back continues its own.
  redis.call('HSET', hash, 'status', 'in_progress', 'lease', request.new_lease,
    'worker', request.worker, 'progressed', '0', 'excused', job.is_suspect and '1' or '0',
    'started_ms', state.started_ms or now_ms, 'attempts', state.failovers + 1)
  leave_notes(state, request.worker)
  local failed_over = state.attempts ~= '0' and state.failovers + 1 > tonumber(state.attempts)
  local is_out_of_faults = (state.faults or 0) + 1 >= tonumber(job.max_attempts)
  local entries, bytes = read_short_log(job.id, state.length, SHORT_LOG_BYTES)
  claimable_bytes = claimable_bytes - #state.record - bytes
  return {job.id, state.record, entries, tonumber(state.length), priority - 1,
    may_pack(job, state) and state.mark or false, job.is_suspect and 1 or 0,
    failed_over and 1 or 0, is_out_of_faults and 1 or 0, state.unheard and 0 or 1}
end

-- Returns the claims, whether the worker is now full, and the job that it had no room for. A
-- suspect, a job on its last attempt, is only ever claimed on its own.
local function claim(request)
  local claims = {}
  while request.room[1].sequences > 0 do
    if claimable_bytes <= 0 or not has_waiting_jobs() then return claims, false end
    local job, priority, passed_over = choose(request)
    if not job then return claims, false end
    if job.is_suspect and #claims > 0 then return claims, false end
    if not make_room(request, job, priority) then return claims, true, job end
    for _, lane in ipairs(passed_over) do redis.call('HINCRBY', key('passed-over'), lane, 1) end
    claims[#claims + 1] = take(request, job, priority)
    if job.is_suspect then break end
  end
  return claims, true
end
