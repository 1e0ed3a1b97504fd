#!lua
-- Queues a job, unless it exists. With no allow-oom flag, a full store refuses this script.
-- ARGV: the terms as JSON, the job's record, the front end's view. Both of those stay opaque.
-- Further ARGV name fields of the job's state.
-- Returns: the outcome, after a refusal the seconds to wait if they are known, and those fields.
-- include pool
-- include queues
-- include quota
-- include admission

local terms = cjson.decode(ARGV[1])
local reply = admit(terms, ARGV[2], ARGV[3])
reply[3] = ARGV[4] and redis.call('HMGET', key('job', terms.id), unpack(ARGV, 4)) or {}
return reply
