-- Which workers may take which jobs. matching.py has the notation of an affinity.

-- The feature of a job whose log has entries of several events.
local PACKED_LOG = 'log=2'

local function parse_needs(affinity, fingerprint)
  local model, terms = string.match(affinity, '^([^;]*)(.*)$')
  local needs = {affinity = affinity, is_plain = terms == '', fingerprint = fingerprint,
    exact_fingerprint = string.match(model, '^[^+]*'), weights = string.match(model, '%+(.*)'),
    features = {}, uses = {}, context = 0, avoided = {}}
  for term, name, value in string.gmatch(terms, ';(([^=]*)=([^;]*))') do
    if name == 'context' then
      needs.context = tonumber(value)
    elseif name == 'not' then
      needs.avoided[value] = true
    elseif name == 'uses' then
      needs.uses[#needs.uses + 1] = value
    else
      needs.features[#needs.features + 1] = term
    end
  end
  return needs
end

-- Those of one job, which are exact where its line's context is only a lower bound.
local function needs_of(id)
  local job = read_job(id, 'affinity', 'fingerprint', 'context_tokens')
  local needs = parse_needs(job.affinity, job.fingerprint)
  needs.context = tonumber(job.context_tokens) or format_1.context_tokens(job)
  return needs
end

local function with_weights(affinity, weights)
  local fingerprint, terms = string.match(affinity, '^([^+;]*)[^;]*(.*)$')
  return fingerprint .. '+' .. weights .. terms
end

local function with_context(affinity, tokens)
  return string.gsub(affinity, ';context=%d+', '') .. ';context=' .. tokens
end

local function has_term(affinity, term)
  return string.find(affinity .. ';', ';' .. term .. ';', 1, true)
end

local function with_term(affinity, term)
  return has_term(affinity, term) and affinity or affinity .. ';' .. term
end

local function profile_of(report)
  local is_release_1 = type(report.abilities) ~= 'table'
  local abilities = is_release_1 and format_1.abilities(report) or report.abilities
  local features = {}
  for _, feature in ipairs(abilities.features) do features[feature] = true end
  return {id = report.id, stays = not report.is_draining, is_release_1 = is_release_1,
    exact_fingerprint = report.fingerprint, fingerprint = abilities.fingerprint,
    weights = report.weights, continues_across_weights = abilities.continues_across_weights,
    features = features, refusals = abilities.refusals or {},
    max_model_len = abilities.max_model_len,
    lease_seconds = tonumber(report.lease_seconds)}
end

-- A report is decoded when it is first needed, which on the usual paths is one at most.
local profiles, worker_ids = {}, nil

local function read_worker(id)
  if profiles[id] == nil then
    local report = redis.call('HGET', key('workers'), id)
    profiles[id] = report and profile_of(cjson.decode(report))
  end
  return profiles[id]
end

local function forget_worker(id)
  redis.call('HDEL', key('workers'), id)
  profiles[id] = false
end

-- A worker counts until it is reaped, since after an outage every worker is silent for a moment.
local function find_worker(test)
  worker_ids = worker_ids or redis.call('HKEYS', key('workers'))
  for _, id in ipairs(worker_ids) do
    local worker = read_worker(id)
    if worker and test(worker) then return worker end
  end
end

-- The first thing that keeps a worker from running a job, and which feature or refusal.
local function lack(worker, needs)
  if worker.exact_fingerprint ~= needs.exact_fingerprint
      and not (worker.fingerprint and worker.fingerprint == needs.fingerprint) then
    return 'model'
  end
  if needs.weights and needs.weights ~= worker.weights and not worker.continues_across_weights then
    return 'weights'
  end
  for _, use in ipairs(needs.uses) do
    if worker.refusals[use] then return 'use', worker.refusals[use] end
  end
  for _, feature in ipairs(needs.features) do
    local any = string.match(feature, '^[^=]*') .. '=*'
    if not (worker.features[feature] or worker.features[any]) then return 'feature', feature end
  end
  if needs.context > worker.max_model_len then return 'context' end
  if worker.is_release_1 and not needs.is_plain then return 'release' end
end

-- Whether the worker will run such a job sooner or later. One that drains takes only its own.
local function serves(worker, needs)
  return not lack(worker, needs) and (worker.stays or needs.weights == worker.weights)
end

-- A worker calls at least once a second, so one that has not may be dead, though not yet reaped.
local function is_silent(worker)
  local expiry = worker.lease_seconds and redis.call('ZSCORE', key('heartbeats'), worker.id)
  return expiry and now_ms > expiry - worker.lease_seconds * 1000 + 1500
end

-- Whether a draining worker has to finish a job, as those that stay have another model or other
-- weights, or cannot read its log. Once it `is_finishing`, it does not give up a job because
-- they are away for a moment.
local function must_finish(needs, is_finishing)
  local is_superseded = is_finishing
  local heir = find_worker(function(peer)
    if not peer.stays then return false end
    local lacked, feature = lack(peer, needs)
    is_superseded = is_superseded or lacked == 'model' or lacked == 'weights'
      or feature == PACKED_LOG
    return not lacked and not is_silent(peer)
  end)
  return is_superseded and not heir
end

-- A worker that had a fault in a job, or that has other weights, is only the last resort.
local function may_take(worker, needs)
  if not serves(worker, needs) then return false end
  if not worker.stays then return must_finish(needs, worker.is_finishing) end
  local function is_first_choice(each)
    return each.stays and not needs.avoided[each.id] and not lack(each, needs)
      and (not needs.weights or needs.weights == each.weights)
  end
  return is_first_choice(worker) or not find_worker(is_first_choice)
end

-- Whether a term on a job's affinity would hide it from the only others that can run it.
local function is_left_to_release_1(needs, worker_id)
  local function is_able(peer) return peer.id ~= worker_id and serves(peer, needs) end
  return find_worker(function(peer) return peer.is_release_1 and is_able(peer) end)
    and not find_worker(function(peer) return not peer.is_release_1 and is_able(peer) end)
end
