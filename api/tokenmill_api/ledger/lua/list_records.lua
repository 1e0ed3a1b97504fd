#!lua flags=no-writes
-- ARGV: the listing, the tenant, 'asc' or 'desc', the id to start after or '', and how many.
-- include pool
-- include records

local index, after, limit = key('index', ARGV[1], ARGV[2]), ARGV[4], tonumber(ARGV[5])
local command, first, last = 'ZRANGEBYLEX', '-', '+'
if ARGV[3] == 'desc' then command, first, last = 'ZREVRANGEBYLEX', '+', '-' end

local records = {}
while #records < limit do
  local start = after == '' and first or '(' .. after
  local ids = redis.call(command, index, start, last, 'LIMIT', 0, limit - #records)
  if #ids == 0 then break end
  for _, id in ipairs(ids) do
    local record = read_record(id)
    if #record > 0 then records[#records + 1] = record end
  end
  after = ids[#ids]
end
return records
