#!lua
-- As submit.lua, for any number of jobs. ARGV: the three arguments of each in turn.
-- include pool
-- include queues
-- include quota
-- include admission

for i = 1, #ARGV, 3 do admit(cjson.decode(ARGV[i]), ARGV[i + 1], ARGV[i + 2]) end
