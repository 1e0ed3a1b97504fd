-- Stands in for the fields that a job lacks when only the first release has written to it.

local format_1 = {}

function format_1.needed_tokens(job)
  local stored = read_job(job.id, 'least_tokens', 'generated_tokens')
  return stored.least_tokens + stored.generated_tokens / job.choices
end

local ANNOUNCEMENTS = {
  response = {id_prefix = 'resp_', outcomes = {cut_short = 'incomplete', expired = 'failed'}},
}

function format_1.announcement(job)
  return ANNOUNCEMENTS[job.announced_as] or {id_prefix = 'job_', outcomes = {}}
end
