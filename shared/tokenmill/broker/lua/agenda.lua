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
