-- Stands in for what the first release does not write, or does not keep up to date.

local format_1 = {}

function format_1.needed_tokens(job)
  return read_job(job.id, 'least_tokens').least_tokens + job.generated_tokens / job.choices
end

-- No more than the job really needs. A worker that then finds it too long hands it back.
function format_1.context_tokens(job)
  return read_job(job.id, 'least_tokens').least_tokens - 128
end

function format_1.prompt_tokens(job)
  local count = 0
  for _, prompt in ipairs(cjson.decode(read_job(job.id, 'record').record).prompts) do
    count = count + #prompt
  end
  return count
end

function format_1.abilities(report)
  return {features = {}, max_model_len = report.kv_cache_tokens}
end

-- It orders a line's tenants by the time of their last turn, in microseconds.
format_1.LEAST_TURN = 1e15

function format_1.tenants_in_turn(turns)
  return redis.call('ZRANGE', turns, format_1.LEAST_TURN, '+inf', 'BYSCORE', 'LIMIT', 0, 64)
end

function format_1.is_cut_short(job)
  local last = redis.call('XREVRANGE', key('log', job.id), '+', '-', 'COUNT', 1)[1]
  return last and string.find(last[2][2], '["f",0,"length"', 9, true)
end

local ANNOUNCEMENTS = {
  response = {id_prefix = 'resp_', outcomes = {cut_short = 'incomplete', expired = 'failed'}},
}

function format_1.announcement(job)
  return ANNOUNCEMENTS[job.announced_as] or {id_prefix = 'job_', outcomes = {}}
end
