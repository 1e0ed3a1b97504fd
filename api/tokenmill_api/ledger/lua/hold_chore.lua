#!lua flags=allow-oom
-- ARGV: the chore, its subject, the lease held, the lease to hold from now on, its milliseconds.
-- Returns: 1, or 0 if the first lease is void.
-- include pool
-- include agenda

if not holds(ARGV[1], ARGV[2], ARGV[3]) then return 0 end
grant(ARGV[1], ARGV[2], ARGV[4], ARGV[5])
return 1
