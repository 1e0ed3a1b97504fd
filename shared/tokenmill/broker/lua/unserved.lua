-- Finds the lines that no live worker can run, says why, and in the end fails their jobs.

-- With a lease of 10 s, a client hears within a minute that its weights have gone.
local SHORT_PATIENCE_MS, LONG_PATIENCE_MS = 45 * 1000, 10 * 60 * 1000
local MOST_TENANTS = 256
-- How near to running a job a worker is that lacks only this.
local NEARNESS = {model = 1, weights = 2, use = 3, feature = 4, context = 5, release = 6}

-- What the nearest worker lacks. Nothing if no worker stays, as the next may be the right one.
local function what_is_lacked(needs)
  local nearest, its_feature
  local able = find_worker(function(worker)
    local lacked, feature = lack(worker, needs)
    if lacked and worker.stays and NEARNESS[lacked] > (NEARNESS[nearest] or 0) then
      nearest, its_feature = lacked, feature
    end
    return serves(worker, needs)
  end)
  if not able then return nearest, its_feature end
end

local function explain(needs, lacked, feature)
  local plugin = feature and string.match(feature, '^plugin=(.*)')
  if lacked == 'model' then
    return {code = 'model_changed',
      message = 'Every live worker has another config or tokenizer than this job was made with.'}
  elseif lacked == 'weights' then
    return {code = 'model_changed',
      message = 'No live worker has the weights that began this job, fp_' .. needs.weights .. '.'}
  elseif lacked == 'use' then
    return {code = 'unsupported_parameter', message = feature}
  elseif plugin then
    return {code = 'processor_missing',
      message = 'No live worker offers the logits processor ' .. plugin .. '.'}
  elseif lacked == 'context' then
    local what = needs.weights and 'This job has grown past' or 'The prompt leaves no room in'
    return {code = 'context_length_exceeded',
      message = what .. ' the context of every live worker that could otherwise run it.'}
  end
  return {code = 'unreadable_job', message = 'The live workers are of too old a release for this '
    .. 'job' .. (feature and ', which needs ' .. feature or '') .. '.'}
end

-- Weights that have gone seldom come back, and a batch row that fails here is made anew. A job
-- that only lacks a rightly equipped worker waits until its deadline, unless its client waits too.
local function patience_ms(needs, lane, lacked)
  local has_begun, has_other_model = needs.weights, lacked == 'model' or lacked == 'weights'
  -- A front end that had seen these workers would have refused the request.
  if lacked == 'use' and not has_begun then
    return lane == 'interactive' and 0 or LONG_PATIENCE_MS
  end
  if has_other_model and has_begun then return SHORT_PATIENCE_MS end
  if has_other_model or lacked == 'context' and not has_begun then
    return lane == 'background' and LONG_PATIENCE_MS or SHORT_PATIENCE_MS
  end
  local is_made_anew = lane == 'batch' and lacked == 'context'
  return (lane == 'interactive' or is_made_anew) and LONG_PATIENCE_MS or math.huge
end

-- Release 1 does not list the lines that it fills, so they are found through their jobs.
local function list_unlisted_lines(lane)
  local ids = redis.call('ZRANDMEMBER', key('waiting', lane), 4)
  ids[#ids + 1] = redis.call('ZRANGE', key('waiting', lane), 0, 0)[1]
  for _, id in ipairs(ids) do
    local job = read_job(id, 'affinity', 'fingerprint', 'lane')
    if job.lane then list_line(job) end
  end
end

local function count_jobs(needs, lane)
  local count, turns = 0, key('turns', needs.affinity, lane)
  for _, tenant in ipairs(redis.call('ZRANGE', turns, 0, MOST_TENANTS - 1)) do
    count = count + redis.call('ZCARD', key('line', needs.affinity, lane, tenant))
  end
  return count
end

-- Returns how much of `limit` is left.
local function fail_jobs(needs, lane, reason, limit)
  while limit > 0 do
    local head = head_of({needs}, lane)
    if not head then break end
    end_job(head.id, 'failed', reason.code, reason.message)
    leave_line(head) -- in case it was evicted, or deleted by hand
    limit = limit - 1
  end
  return limit
end

-- Brings the `unserved` key up to date, and fails up to `limit` jobs. Returns how many.
local function review_lines(limit)
  local fields, earlier, left = redis.call('HGETALL', key('unserved')), {}, limit
  for i = 1, #fields, 2 do earlier[fields[i]] = cjson.decode(fields[i + 1]) end

  local function review(needs, lane)
    local lacked, feature = what_is_lacked(needs)
    if not lacked then return end
    local field, reason = lane .. ':' .. needs.affinity, explain(needs, lacked, feature)
    local known = earlier[field] and earlier[field].code == reason.code and earlier[field] or {}
    reason.lane, reason.affinity, reason.since_ms = lane, needs.affinity, known.since_ms or now_ms
    if now_ms - reason.since_ms >= patience_ms(needs, lane, lacked) then
      left = fail_jobs(needs, lane, reason, left)
    end
    reason.jobs = count_jobs(needs, lane)
    if reason.jobs == 0 then return end
    earlier[field] = nil
    if reason.jobs ~= known.jobs or reason.message ~= known.message then
      redis.call('HSET', key('unserved'), field, cjson.encode(reason))
    end
  end

  for _, lane in ipairs(LANES) do
    list_unlisted_lines(lane)
    for affinity, needs in pairs(read_lines(lane)) do
      if redis.call('EXISTS', key('turns', affinity, lane)) == 1 then
        review(needs, lane)
      else -- emptied by release 1
        redis.call('HDEL', key('lines', lane), affinity)
      end
    end
  end
  for field in pairs(earlier) do redis.call('HDEL', key('unserved'), field) end
  return limit - left
end
