#!lua flags=no-writes
-- Reads the jobs that have ended. ARGV: the bytes after which to stop, then the jobs.
-- Returns: the record, the view and the log of each that has ended; the ids that are unknown;
-- and 1 if it stopped early. A log that is too long to read at once comes as `[]`.
-- include pool

local room, ended, unknown = tonumber(ARGV[1]), {}, {}
for i = 2, #ARGV do
  if room <= 0 then return {ended, unknown, 1} end
  local status = redis.call('HGET', key('job', ARGV[i]), 'status')
  if not status then
    unknown[#unknown + 1] = ARGV[i]
  elseif status ~= 'queued' and status ~= 'in_progress' then
    local job = read_job(ARGV[i], 'record', 'view', 'length')
    local log = '[' .. table.concat(read_short_log(job.id, job.length), ',') .. ']'
    ended[#ended + 1] = {job.record, job.view, log}
    room = room - #job.record - #job.view - #log
  end
end
return {ended, unknown, 0}
