#!lua flags=allow-oom
-- Leases the chores that are due. ARGV: the lease, its milliseconds, then pairs of a chore and
-- the most to take of it. Returns: each chore and subject, and the milliseconds until the next.
-- include pool
-- include agenda

local taken, next_ms = {}, tonumber(ARGV[2])
for i = 3, #ARGV, 2 do
  local chore, room = ARGV[i], tonumber(ARGV[i + 1])
  local first = redis.call('ZRANGE', key('agenda', chore), 0, room - 1, 'WITHSCORES')
  for j = 1, #first, 2 do
    if tonumber(first[j + 1]) <= now_ms then
      grant(chore, first[j], ARGV[1], ARGV[2])
      taken[#taken + 1] = {chore, first[j]}
    else
      next_ms = math.min(next_ms, first[j + 1] - now_ms)
    end
  end
end
return {taken, next_ms}
