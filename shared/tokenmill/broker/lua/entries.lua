-- Reads a log's entries, in no more bytes than the store's other clients can wait for.

local MOST_ENTRIES, LARGE_ENTRY_BYTES, SHORT_LOG_BYTES = 1024, 4096, 64 * 1024

-- The entries from the one that holds event `after` + 1, until they have `room` bytes. Also
-- returns the number of the last event that they hold, and the room that is left.
local function read_entries(id, after, length, room)
  local entries, count = {}, 1
  -- XRANGE counts only entries, so it is asked for several at once only while they are small.
  while after < length and room > 0 and #entries < MOST_ENTRIES do
    local found = redis.call('XRANGE', key('log', id), '(0-' .. after, '+', 'COUNT', count)
    local bytes = 0
    if #found == 0 then break end
    for _, entry in ipairs(found) do
      if bytes >= room then break end
      entries[#entries + 1], bytes, after = entry[2][2], bytes + #entry[2][2], entry[1]
    end
    after, room = tonumber(string.sub(after, 3)), room - bytes
    count = bytes < LARGE_ENTRY_BYTES * count and 16 or 1
  end
  return entries, after, room
end

-- A whole log, or no entry if it has more than about `room` bytes. Also returns the bytes read.
local function read_short_log(id, length, room)
  local entries, last, left = read_entries(id, 0, tonumber(length), room)
  return last == tonumber(length) and entries or {}, room - left
end
