-- What every script of a pool shares. KEYS[1] is the pool's prefix; keys.py lists the keys.

local LANES = {'interactive', 'background', 'batch'}
local GROUP = 'workers'

local function key(...)
  return KEYS[1] .. table.concat({...}, ':')
end

local function keys_by_lane(kind)
  return key(kind, LANES[1]), key(kind, LANES[2]), key(kind, LANES[3])
end

-- One clock for the whole fleet: the store's.
local clock = redis.call('TIME')
local now_us = clock[1] * 1000000 + clock[2]
local now_ms = math.floor(now_us / 1000)

-- The named fields of a job, with false for those that are missing.
local function read_job(id, ...)
  local names, job = {...}, {id = id}
  for i, value in ipairs(redis.call('HMGET', key('job', id), ...)) do
    job[names[i]] = value
  end
  return job
end
