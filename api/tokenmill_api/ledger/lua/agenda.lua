-- The ledger's list of chores. rq only carries them, so losing rq's store loses none.
-- A chore that is leased is due again when its lease runs out.

local function schedule(chore, subject, due_ms)
  redis.call('ZADD', key('agenda', chore), due_ms, subject)
  redis.call('HDEL', key('leases', chore), subject)
end

local function strike_off(chore, subject)
  redis.call('ZREM', key('agenda', chore), subject)
  redis.call('HDEL', key('leases', chore), subject)
end

local function holds(chore, subject, lease)
  return redis.call('HGET', key('leases', chore), subject) == lease
end

local function grant(chore, subject, lease, milliseconds)
  redis.call('ZADD', key('agenda', chore), now_ms + milliseconds, subject)
  redis.call('HSET', key('leases', chore), subject, lease)
end

-- How many unfinished batches divide the share of the subject's tenant between them.
local function sharers(subject)
  local tenant = redis.call('HGET', key('record', subject), 'tenant')
  return tenant and math.max(1, redis.call('SCARD', key('unfinished', tenant))) or 1
end
