#!lua flags=allow-oom
-- A worker's one round trip: renew, write, hand back and claim. It runs at the memory limit too,
-- since accepted work is never dropped.
-- ARGV: consumer.py's request, as JSON, then the events of each of its writes.
-- Returns: the fields of ExchangeResult, in order.
-- include pool
-- include entries
-- include lifecycle
-- include quota
-- include claim
-- include writes

local request = cjson.decode(ARGV[1])
local worker, profile = request.identity.id, profile_of(request.identity)
request.worker, request.profile, request.lines = worker, profile, {}
profile.stays, profile.is_finishing = not request.draining, request.finishing

local function next_expiry()
  return tonumber(redis.call('ZRANGE', key('heartbeats'), 0, 0, 'WITHSCORES')[2] or now_ms)
end

-- Tells submitters how much room the worker has left. If it may have been woken for a job that it
-- leaves, another is woken in its place. Returns whether it has none.
local function state_room(is_full, left_out, reserved)
  local places = request.room[#LANES].sequences
  local had_room = left_out
    and (request.was_woken or tonumber(redis.call('ZSCORE', key('room'), worker) or 0) > 0)
  local room = (is_full or places <= 0) and math.min(places, 0)
    or math.max(places - request.reluctance, 0.5)
  redis.call('ZADD', key('room'), room, worker)
  if had_room and not reserved[left_out.id] then wake_worker(needs_of(left_out.id), 0) end
  for id in pairs(reserved) do
    if read_job(id, 'status').status == 'queued' then wake_worker(needs_of(id), 0) end
  end
  return room <= 0
end

-- The shard as a whole: its running interactive jobs, its workers, and the shards that it lists.
-- Last, whether an admin has asked this worker to leave.
local function survey()
  local running = redis.call('XLEN', key('queue', LANES[1]))
    - redis.call('ZCARD', key('waiting', LANES[1]))
  return {running, redis.call('ZCARD', key('heartbeats')),
    redis.call('ZRANGE', key('shards'), 0, -1), redis.call('EXISTS', key('dismissed', worker))}
end

local is_new = redis.call('ZADD', key('heartbeats'), now_ms + request.lease_ms, worker) == 1
local reconcile = request.reconcile or request.leaving
if is_new or reconcile then create_queues() end
if request.report ~= '' then redis.call('HSET', key('workers'), worker, request.report) end
if request.draining then redis.call('ZREM', key('room'), worker) end

local gone, unheard, held_entries = apply_writes(request)

if request.leaving then
  if request.lost then lose_worker(worker) else remove_worker(worker, hand_back) end
  return {gone, {}, 0, 1, 0, {}, {}, {}}
end
if reconcile then
  -- What the worker did not list, it has given up, or it never heard of the claim.
  for _, id in ipairs(jobs_of(worker, held_entries)) do hand_back(id) end
  expire_overdue_jobs(64)
end
local expiry = next_expiry()
if request.reap and expiry <= now_ms then
  reap_silent_workers()
  expiry = next_expiry()
end

local reserved = end_reservations((request.may_claim or request.was_woken) and worker)
local claims, is_full, left_out = {}, false, nil
if request.may_claim then claims, is_full, left_out = claim(request) end
local waiting = request.peeks and peek(request)
if not request.may_claim then is_full = waiting end
if is_full then left_out = left_out or waiting end
is_full = not request.draining and state_room(is_full, left_out, reserved)
-- In this same step, or a job might yet be left to a worker that is about to exit. One that drains
-- lists all of its jobs in every call.
local has_left = request.draining and #claims == 0 and not next(held_entries)
  and not peek(request) and not has_more_to_do()
if has_left then remove_worker(worker, hand_back) end

return {gone, claims, has_more_to_do() and 0 or expiry - now_ms, has_left and 1 or 0,
  is_full and 1 or 0, unheard, waiting and describe_wait(waiting) or {},
  request.reconcile and survey() or {}}
