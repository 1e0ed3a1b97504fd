-- The lines in which jobs wait: one for each affinity, lane and tenant.
-- include shares

-- How many workers are looked at for one to wake. The others look for work at each heartbeat.
local WAKE_CANDIDATES = 256
local LINE_FIELDS = {'status', 'affinity', 'fingerprint', 'lane', 'tenant', 'order'}

-- Counts one of the worker's places as taken. False if it is not listening.
local function wake(id, may_wait)
  if redis.call('SPUBLISH', key('wake', id), may_wait and '~' or '') > 0 then
    return redis.call('ZINCRBY', key('room'), -1, id)
  end
  redis.call('ZREM', key('room'), id)
  return false
end

-- Wakes one worker, so that a job costs the same in any size of fleet: of those that may take it,
-- the one with the most room, which must be above `least_room`.
local function wake_worker(needs, least_room, may_wait)
  local skipped = 0
  while skipped < WAKE_CANDIDATES do
    local first = redis.call('ZREVRANGE', key('room'), skipped, skipped, 'WITHSCORES')
    local id = first[1]
    if not id or tonumber(first[2]) <= (least_room or -math.huge) then return end
    local worker = read_worker(id)
    if worker and not may_take(worker, needs) then
      skipped = skipped + 1
    elseif wake(id, may_wait) then
      return
    end
  end
end

-- The needs of each line of a lane, by its affinity.
local function read_lines(lane)
  local fields, lines = redis.call('HGETALL', key('lines', lane)), {}
  for i = 1, #fields, 2 do lines[fields[i]] = parse_needs(fields[i], fields[i + 1]) end
  return lines
end

-- `job` holds affinity, lane and fingerprint. A job of release 1 has no fingerprint.
local function list_line(job)
  local listed = redis.call('HGET', key('lines', job.lane), job.affinity)
  if not listed or job.fingerprint and listed ~= job.fingerprint then
    redis.call('HSET', key('lines', job.lane), job.affinity, job.fingerprint or '')
  end
end

-- `job` holds its id and the LINE_FIELDS, here and in `offer`.
local function enter_line(job)
  local turns = key('turns', job.affinity, job.lane)
  redis.call('ZADD', key('line', job.affinity, job.lane, job.tenant), job.order, job.id)
  if not redis.call('ZSCORE', turns, job.tenant) then
    redis.call('ZADD', turns, level_up(turns, job.lane, job.tenant), job.tenant)
  end
  redis.call('ZADD', key('waiting', job.lane), 'NX', now_ms, job.id)
  list_line(job)
end

local function offer(job)
  enter_line(job)
  wake_worker(parse_needs(job.affinity, job.fingerprint), nil, job.lane ~= LANES[1])
end

-- `job` holds id, affinity, lane and tenant, here and below.
local function exit_line(job)
  local line, turns = key('line', job.affinity, job.lane, job.tenant),
    key('turns', job.affinity, job.lane)
  redis.call('ZREM', line, job.id)
  if redis.call('EXISTS', line) == 1 then return end
  redis.call('ZREM', turns, job.tenant)
  if redis.call('EXISTS', turns) == 0 then
    redis.call('HDEL', key('lines', job.lane), job.affinity)
  end
end

-- Returns whether other jobs wait in the lane.
local function leave_line(job)
  exit_line(job)
  redis.call('ZREM', key('waiting', job.lane), job.id)
  if redis.call('EXISTS', key('waiting', job.lane)) == 1 then return true end
  redis.call('HDEL', key('passed-over'), job.lane)
  redis.call('DEL', key('served', job.lane))
end

-- The job keeps its age, and the time since when it has waited.
local function change_line(job, affinity)
  exit_line(job)
  redis.call('HSET', key('job', job.id), 'affinity', affinity)
  offer(read_job(job.id, unpack(LINE_FIELDS)))
end

-- The next job of these lines: the oldest of the tenant that has been served least. Its id is
-- empty if the tenant's line was evicted.
local function head_of(lines, lane)
  local head, turn, order = nil, math.huge, math.huge
  for _, needs in pairs(lines) do
    local first = redis.call('ZRANGE', key('turns', needs.affinity, lane), 0, 0, 'WITHSCORES')
    if first[1] and tonumber(first[2]) < turn then
      turn = tonumber(first[2])
      head = {id = '', affinity = needs.affinity, lane = lane, tenant = first[1], turn = turn}
    end
  end
  for _, needs in pairs(head and lines or {}) do
    local first = redis.call('ZRANGE', key('line', needs.affinity, lane, head.tenant), 0, 0,
      'WITHSCORES')
    if first[1] and tonumber(first[2]) < order then
      head.id, head.affinity, order = first[1], needs.affinity, tonumber(first[2])
    end
  end
  return head
end
