#!lua flags=no-writes
-- ARGV: a batch's id. Returns: the batch, its checkpoint and the store's time in milliseconds.
-- include pool

local id = ARGV[1]
return {redis.call('HGETALL', key('record', id)), redis.call('GET', key('checkpoint', id)), now_ms}
