#!lua flags=no-writes
-- ARGV: a batch's id. Returns: the batch, its checkpoint, the store's time in milliseconds, and
-- how many unfinished batches its tenant has.
-- include pool
-- include agenda

local id = ARGV[1]
local batch, checkpoint = key('record', id), key('checkpoint', id)
return {redis.call('HGETALL', batch), redis.call('GET', checkpoint), now_ms, sharers(id)}
