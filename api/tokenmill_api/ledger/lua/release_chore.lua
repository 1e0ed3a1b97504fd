#!lua flags=allow-oom
-- ARGV: the chore, its subject, the lease, and the milliseconds until it is due again, if ever.
-- include pool
-- include agenda

if not holds(ARGV[1], ARGV[2], ARGV[3]) then return end
if ARGV[4] then schedule(ARGV[1], ARGV[2], now_ms + ARGV[4]) else strike_off(ARGV[1], ARGV[2]) end
