-- What tenants have used. The script that settles a piece of work also counts it, so it counts once.

local USAGE_VERSION = 1
local DAY_MS = 86400000

-- `figures` are in the order of usage.py's. Only the ledger has to say whose `pool` they are of.
local function count_usage(tenant, figures, pool)
  local hash, day = key('usage', tenant), math.floor(now_ms / DAY_MS)
  if redis.call('HSETNX', hash, 'version', USAGE_VERSION) == 1 then
    redis.call('ZADD', key('users'), 0, tenant)
  end
  for place, figure in ipairs(figures) do
    if tonumber(figure) > 0 then
      redis.call('HINCRBY', hash, table.concat({day, place, pool}, ' '), figure)
    end
  end
end
