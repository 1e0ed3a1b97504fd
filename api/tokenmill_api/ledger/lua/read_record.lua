#!lua flags=no-writes
-- ARGV: the id of a file or a batch.
-- include pool
-- include records

return read_record(ARGV[1])
