#!lua flags=no-writes
-- ARGV: the job, how many entries to skip, and the most to return.
-- Returns: the job's status, the length of its log and the entries; nothing if it is unknown.
-- include pool

local job = read_job(ARGV[1], 'status', 'length')
if not job.status then return false end

local entries = {}
for i, entry in ipairs(redis.call('XRANGE', key('log', job.id), '(0-' .. ARGV[2], '+',
    'COUNT', ARGV[3])) do
  entries[i] = entry[2][2]
end
return {job.status, tonumber(job.length), entries}
