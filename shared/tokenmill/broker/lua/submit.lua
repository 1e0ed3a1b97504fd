#!lua
-- Queues a job, unless it exists. With no allow-oom flag, a full store refuses this script.
-- ARGV: the terms as JSON, the job's record, the front end's view. Both of those stay opaque.
-- Returns: the outcome, and after a refusal the seconds to wait if they are known.
-- include pool
-- include queues
-- include quota
-- include admission

return admit(cjson.decode(ARGV[1]), ARGV[2], ARGV[3])
