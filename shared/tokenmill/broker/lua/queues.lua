-- All that a new job needs on its way into a queue.
-- include format_1
-- include matching
-- include lines
-- include prefixes

local function create_queues()
  if redis.call('EXISTS', keys_by_lane('queue')) == #LANES then return end
  for _, lane in ipairs(LANES) do
    if redis.call('EXISTS', key('queue', lane)) == 0 then
      redis.call('XGROUP', 'CREATE', key('queue', lane), GROUP, '0', 'MKSTREAM')
    end
  end
end
