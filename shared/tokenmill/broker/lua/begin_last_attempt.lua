#!lua flags=allow-oom
-- From here on, the loss of its worker fails a suspect. ARGV: the job and its lease.
-- include pool

if read_job(ARGV[1], 'lease').lease == ARGV[2] then
  redis.call('HSET', key('job', ARGV[1]), 'excused', 0)
end
