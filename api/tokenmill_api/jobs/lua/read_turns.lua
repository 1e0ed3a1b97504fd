#!lua flags=no-writes
-- Reads a conversation backwards. ARGV: the part to begin with, the most parts, and the bytes after
-- which to stop. Returns the part to go on with, or '', and the items of each; nil if one has gone.

local parts, name, room, found = KEYS[1] .. 'conversation', ARGV[1], tonumber(ARGV[3]), {}

while name and #found < tonumber(ARGV[2]) and room > 0 do
  local items, parent = unpack(redis.call('HMGET', parts, 'items:' .. name, 'parent:' .. name))
  if not items then return nil end
  found[#found + 1], room, name = items, room - #items, parent
end
return {name or '', found}
