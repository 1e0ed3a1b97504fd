-- How the tenants of a lane share its tokens: the one that has been served the fewest goes next.
-- The count lasts only while jobs wait, since until then nobody is served at another's expense.

-- Not a tenant's name, which is never empty. Its count is that of the last tenant to get a turn.
local PACE = ''

local function tokens_served(lane, tenant)
  return tonumber(redis.call('HGET', key('served', lane), tenant) or 0)
end

-- A tenant that begins to wait starts level with the first of the line's `turns`, or if there is
-- none, at the pace. So idle time earns it nothing.
local function level_up(turns, lane, tenant)
  local counts = redis.call('HMGET', key('served', lane), tenant, PACE)
  local own, pace = tonumber(counts[1] or 0), tonumber(counts[2] or 0)
  local first = tonumber(redis.call('ZRANGE', turns, 0, 0, 'WITHSCORES')[2])
  if first and first < format_1.LEAST_TURN then pace = first end
  if own < pace then redis.call('HSET', key('served', lane), tenant, pace) end
  return math.max(own, pace)
end

-- Returns the tenant's new count.
local function serve(lane, tenant, tokens)
  return redis.call('HINCRBY', key('served', lane), tenant, tokens)
end

local function set_pace(lane, tokens)
  redis.call('HSET', key('served', lane), PACE, tokens)
end
