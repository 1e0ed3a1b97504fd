-- What every script of a pool shares. KEYS[1] is the pool's prefix; keys.py lists the keys.

local LANES = {'interactive', 'background', 'batch'}
local GROUP = 'workers'

local function key(...)
  return KEYS[1] .. table.concat({...}, ':')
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

-- A whole log without its marks, or nothing if reading it would hold up the store's other clients.
local function read_short_log(id, length)
  local log = {}
  if tonumber(length) > 1024 then return log end
  for i, entry in ipairs(redis.call('XRANGE', key('log', id), '-', '+')) do
    log[i] = string.sub(entry[2][2], 9)
  end
  return log
end
