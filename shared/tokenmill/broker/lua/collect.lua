#!lua flags=no-writes
-- Reads the jobs that have ended. ARGV: the bytes after which to stop, then the jobs.
-- Returns: the record, the view and the log's entries of each that has ended; the ids that are
-- unknown; and 1 if it stopped early. A log that is too long to read at once has no entries.
-- include pool
-- include entries

local room, ended, unknown = tonumber(ARGV[1]), {}, {}
for i = 2, #ARGV do
  if room <= 0 then return {ended, unknown, 1} end
  local status = redis.call('HGET', key('job', ARGV[i]), 'status')
  if not status then
    unknown[#unknown + 1] = ARGV[i]
  elseif status ~= 'queued' and status ~= 'in_progress' then
    local job = read_job(ARGV[i], 'record', 'view', 'length')
    local entries, bytes = read_short_log(job.id, job.length, 4 * SHORT_LOG_BYTES)
    ended[#ended + 1] = {job.record, job.view, entries}
    -- The caller reads a long log whole, however large it is, so that is the last.
    room = #entries > 0 and room - #job.record - #job.view - bytes or 0
  end
end
return {ended, unknown, 0}
