-- What every script of a pool shares. KEYS[1] is the pool's prefix; keys.py lists the keys.

local LANES = {'interactive', 'background', 'batch'}
local GROUP = 'workers'

local PREFIX = KEYS[1]

local function key(kind, part, more, ...)
  if more then return PREFIX .. table.concat({kind, part, more, ...}, ':') end
  return part and PREFIX .. kind .. ':' .. part or PREFIX .. kind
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
  local names, values, job = {...}, redis.call('HMGET', key('job', id), ...), {id = id}
  for i = 1, #names do job[names[i]] = values[i] end
  return job
end
