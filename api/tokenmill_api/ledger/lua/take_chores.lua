#!lua flags=allow-oom
-- Leases the chores that are due. ARGV: the lease, its milliseconds, then pairs of a chore and
-- the most to take of it. Returns: each chore and subject, and the milliseconds until the next.
-- include pool
-- include agenda

-- Looking at both ends finds a newcomer behind a backlog of any length.
local FROM_EACH_END = 256

-- The longest wait goes first, where a tenant's batches divide their waits between them.
local function due_in_order(agenda)
  local due, is_listed = {}, {}
  for _, ends in ipairs({{'-inf', now_ms, 'BYSCORE'}, {now_ms, '-inf', 'BYSCORE', 'REV'}}) do
    local found = redis.call('ZRANGE', agenda, ends[1], ends[2],
      'LIMIT', 0, FROM_EACH_END, 'WITHSCORES', unpack(ends, 3))
    for i = 1, #found, 2 do
      local subject, waited_ms = found[i], now_ms - found[i + 1] + 1
      if not is_listed[subject] then
        is_listed[subject] = true
        due[#due + 1] = {subject = subject, claim = waited_ms / sharers(subject)}
      end
    end
  end
  table.sort(due, function(a, b) return a.claim > b.claim end)
  return due
end

local taken, next_ms = {}, tonumber(ARGV[2])
for i = 3, #ARGV, 2 do
  local chore, room = ARGV[i], tonumber(ARGV[i + 1])
  local agenda = key('agenda', chore)
  local due = due_in_order(agenda)
  if #due < room then
    local later = redis.call('ZRANGE', agenda, #due, #due, 'WITHSCORES')[2]
    if later then next_ms = math.min(next_ms, later - now_ms) end
  end
  for j = 1, math.min(room, #due) do
    grant(chore, due[j].subject, ARGV[1], ARGV[2])
    taken[#taken + 1] = {chore, due[j].subject}
  end
end
return {taken, next_ms}
