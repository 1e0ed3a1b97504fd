-- What is left of a job that has ended, once the job itself has gone.
-- include usage

local MOST_UNLOGGED_ENDINGS = 10000

local function count(event)
  redis.call('HINCRBY', key('counts'), event, 1)
end

-- A row may run twice, so the ledger counts it with its result. A prompt that no worker has read
-- is not counted.
local function count_ending(job, status)
  count(status)
  if job.lane == 'batch' then return end
  local prompt_tokens = job.length == '0' and 0 or job.prompt_tokens or format_1.prompt_tokens(job)
  count_usage(job.tenant, {1, prompt_tokens, job.cached_tokens or 0, job.generated_tokens})
end

-- Leaves an ending to the next sweep, whose front end logs it.
local function note_ending(job, status, code)
  local ending = {job.id, status, code, job.tenant, job.lane, tonumber(job.generated_tokens),
    now_ms - job.created_ms}
  redis.call('XADD', key('endings'), 'MAXLEN', '~', MOST_UNLOGGED_ENDINGS, '*',
    'e', cjson.encode(ending))
end

local function take_endings(limit)
  local endings, stream = {}, key('endings')
  for i, entry in ipairs(redis.call('XRANGE', stream, '-', '+', 'COUNT', limit)) do
    endings[i] = entry[2][2]
    redis.call('XDEL', stream, entry[1])
  end
  if #endings > 0 and redis.call('XLEN', stream) == 0 then redis.call('DEL', stream) end
  return endings
end
