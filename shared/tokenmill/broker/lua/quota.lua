-- What a tenant has used of its limits in this pool.

local WINDOW_SECONDS = 60
local now_seconds = math.floor(now_ms / 1000)

local function charge(tenant, tokens)
  redis.call('HINCRBY', key('spent', tenant), now_seconds, tokens)
  redis.call('EXPIRE', key('spent', tenant), WINDOW_SECONDS)
end

-- The tokens of the last minute: their sum, and their number by age in seconds.
local function read_spent(tenant)
  local fields, total, by_age = redis.call('HGETALL', key('spent', tenant)), 0, {}
  for i = 1, #fields, 2 do
    local age = now_seconds - fields[i]
    if age >= WINDOW_SECONDS then
      redis.call('HDEL', key('spent', tenant), fields[i])
    else
      total, by_age[age] = total + fields[i + 1], tonumber(fields[i + 1])
    end
  end
  return total, by_age
end

-- The seconds until the tenant's last minute has room for `tokens`. 0 if it has now.
local function seconds_until_affordable(tenant, tokens, limit)
  local total, by_age = read_spent(tenant)
  for seconds = 0, WINDOW_SECONDS - 1 do
    total = total - (by_age[WINDOW_SECONDS - seconds] or 0)
    if total + tokens <= limit then return seconds end
  end
  return WINDOW_SECONDS
end
