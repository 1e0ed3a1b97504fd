-- Sends a job to the worker that has the start of its prompt in its cache: that prefix's owner.
-- prefixes.py makes the hashes. A note is `<worker> <how many jobs have followed it>`.

local NOTE_MS, RESERVATION_MS = 10 * 60 * 1000, 100
-- A conversation soon outgrows a note. A prefix that more jobs follow is common, as a system prompt
-- is, and would draw them all to one worker.
local MOST_FOLLOWERS = 3

local function note_key(prefix)
  return key('prefix', prefix[1])
end

-- An owner needs room, and may have only so many places fewer than the emptiest worker.
local function is_worth_following(owner, followers, tokens)
  local room = tonumber(redis.call('ZSCORE', key('room'), owner) or 0)
  if room <= 0 then return false end
  local most = redis.call('ZREVRANGE', key('room'), 0, 0, 'WITHSCORES')[2]
  local fewer = math.max(most / 2, 8)
  if followers >= MOST_FOLLOWERS then fewer = math.min(tokens / 256, math.max(most / 8, 1.5)) end
  return most - room <= fewer
end

-- `prefixes` are pairs of a hash and its tokens, shortest first. Returns the owner to wait for, if
-- any, and the notes for the job's worker to leave, as `<hash> <followers>`.
local function look_up_prefixes(prefixes)
  local keys, owner, notes = {}, nil, {}
  for i, prefix in ipairs(prefixes) do keys[i] = note_key(prefix) end
  local found = redis.call('MGET', unpack(keys))
  for i = #prefixes, 1, -1 do
    local worker, followers = string.match(found[i] or '', '^(.*) (%d+)$')
    notes[#notes + 1] = prefixes[i][1] .. ' ' .. (worker and followers + 1 or 0)
    if worker then
      owner = is_worth_following(worker, tonumber(followers), prefixes[i][2]) and worker
      break
    end
  end
  return owner, table.concat(notes, ' ')
end

-- `job` holds prefixes and retention_ms. Nothing of a prompt outlasts its job's retention.
local function leave_notes(job, worker)
  local milliseconds = math.min(NOTE_MS, job.retention_ms)
  for hash, followers in string.gmatch(job.prefixes or '', '(%S+) (%S+)') do
    redis.call('SET', note_key({hash}), worker .. ' ' .. followers, 'PX', milliseconds)
  end
end

-- Keeps a new job out of its line for a moment, and wakes the owner. False if that cannot take it.
local function reserve(job, owner)
  local worker = read_worker(owner)
  local is_able = worker and not is_silent(worker)
    and may_take(worker, parse_needs(job.affinity, job.fingerprint))
  if not (is_able and wake(owner)) then return false end
  redis.call('ZADD', key('reserved'), now_ms + RESERVATION_MS, job.id .. ' ' .. owner)
  redis.call('ZADD', key('waiting', job.lane), now_ms, job.id)
  return true
end

-- Puts the jobs that are reserved for `worker` in their lines, and returns them. Those that another
-- owner has left for too long are offered to the rest of the fleet.
local function end_reservations(worker)
  local reserved, own = redis.call('ZRANGE', key('reserved'), 0, 255, 'WITHSCORES'), {}
  for i = 1, #reserved, 2 do
    local id, owner = string.match(reserved[i], '^(%S+) (.*)$')
    if owner == worker or tonumber(reserved[i + 1]) <= now_ms then
      redis.call('ZREM', key('reserved'), reserved[i])
      local job = read_job(id, unpack(LINE_FIELDS))
      if job.status == 'queued' and owner == worker then
        enter_line(job)
        own[id] = true
      elseif job.status == 'queued' then
        redis.call('ZREM', key('room'), owner)
        offer(job)
      elseif not job.status then -- evicted, or deleted by hand
        for _, lane in ipairs(LANES) do redis.call('ZREM', key('waiting', lane), id) end
      end
    end
  end
  return own
end
