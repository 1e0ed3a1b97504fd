#!lua flags=no-writes
-- Looks through tenants' jobs, newest first.
-- ARGV: the id to start after or '', a status or '', the most jobs to find and to look at for each
-- tenant, then the tenants.
-- Returns: the ids found, and those at which it stopped short of a tenant's oldest.
-- include pool

local start, status = ARGV[1] == '' and '+' or '(' .. ARGV[1], ARGV[2]
local wanted, reach = tonumber(ARGV[3]), tonumber(ARGV[4])

local found, stops = {}, {}
for i = 5, #ARGV do
  local ids = redis.call('ZREVRANGEBYLEX', key('listing', ARGV[i]), start, '-', 'LIMIT', 0, reach)
  local before = #found
  for place, id in ipairs(ids) do
    local actual = redis.call('HGET', key('job', id), 'status')
    if actual and (status == '' or actual == status) then found[#found + 1] = id end
    if place == reach or #found - before == wanted then
      stops[#stops + 1] = id
      break
    end
  end
end
return {found, stops}
