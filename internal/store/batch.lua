-- One call applies a batch of lock operations, and touches only the keys that
-- it declares. This file is the uncontended path, which spends about one Redis
-- command on each operation, and hands the rest to settle in line.lua. It is
-- straight-line code because Lua builds every function anew on each call.
-- docs/design.md describes the keys and their values.
--
-- Operations come in five runs. Frees, takes and extends release, acquire and
-- renew an exclusive lock. Rewrites, which follow the frees, mark one, or on a
-- quorum give it the agreed fence. The others are last, and each may have
-- companions: further ids that ask the same of its key, and come after them all.
--
-- The plan, such as "fftoo+L", has each operation's run by its initial, a + for each
-- companion, and then the flags. Where Redis may evict, flag E is followed by the
-- grace period in ms. Elsewhere, flag D drops the others' entries from any ledger.
--
--   KEYS  the clock and the grace key
--         LOCKS    each operation's lock
--         LINES    with flag L, each one's line
--         CLEARED  with flag C, each one's note of a cleared mark
--         with flag E or D, the ledger
--   ARGV  the plan, and the highest fence that the caller has seen here
--         IDS      each operation's id, and then each companion's
--         TERMS    for each rewrite, take and extend, its lease in ms; for each
--                  other, "<verb> <a> <b> <companions> <data>"
--         VALUES   each rewrite's new value
--   Reply the clock, or "" if it did not move, when each operation simply
--         succeeded and the takes have its last fence. Otherwise {that, the
--         takes' fence, a list with the index, status, a and b of each id that
--         has more to say}. An operation's answer is its companions' too, with
--         any a counting up, unless theirs follow. Or, if nothing was done, a number.

local NEEDS_LINES, NO_GRACE_KEY, ROLLED_BACK = 1, 2, 3
local ID = 22 -- where the id starts in an exclusive holder's value
local FENCES = 64 -- the length of a clock while no key has a line

local KEYS, ARGV, call, try, sub = KEYS, ARGV, redis.call, redis.pcall, string.sub
local lastFree, lastRewrite, lastTake, lastExtend, count, idCount, withLines, withCleared, withLedger, gracePeriod, heartbeat =
  string.match(ARGV[1], '^f*()r*()t*()e*()o*()%+*()(L?)(C?)([ED]?)(%d*)(H?)') -- each () is the position after a run
lastFree, lastRewrite, lastTake, lastExtend = lastFree - 1, lastRewrite - 1, lastTake - 1, lastExtend - 1
count, idCount = count - 1, idCount - 1

-- Operation i has the lock KEYS[LOCKS + i], the id ARGV[IDS + i], and so on. The
-- frees come first and have no terms or values, so those lists skip them.
local LOCKS = 2
local LINES = withLines ~= '' and LOCKS + count
local CLEARED = withCleared ~= '' and (LINES or LOCKS) + count
local IDS = 2
local TERMS = IDS + idCount - lastFree
local VALUES = TERMS + count - lastFree
local ledger = withLedger == 'E' and KEYS[#KEYS]

-- One read serves the clock, the grace key and the frees.
local values = call('MGET', unpack(KEYS, 1, LOCKS + lastFree))
local clock, graceEnd = values[1], tonumber(values[2] or '')
if not graceEnd then return NO_GRACE_KEY end

-- An operation on a key that has a line must go through it. Where no key has
-- one, as when no lock waits or shares, the clock saves looking.
local anyLine, lined = not clock or #clock ~= FENCES, {}
if anyLine and count > 0 and not LINES then return NEEDS_LINES end
if anyLine and (lastTake < 3 or call('EXISTS', unpack(KEYS, LINES + 1, LINES + lastTake)) > 0) then
  for i = 1, lastTake do lined[i] = call('EXISTS', KEYS[LINES + i]) == 1 end
end

-- A clock that is not one counts as missing. One behind the caller's means that
-- Redis has lost writes: only a heartbeat, with flag H, may move it on.
local seen, last = ARGV[2] + 0, -1
if clock and #clock >= FENCES and string.find(clock, '^[0-5]%d*$') then last = sub(clock, 1, 16) + 0 end
if last < seen and seen > 0 and heartbeat == '' then return ROLLED_BACK end

local unsettled, freed = {}, 0
for i = 1, lastFree do
  local value = values[LOCKS + i]
  if value and not lined[i] and sub(value, ID) == ARGV[IDS + i] then
    freed = freed + 1
    values[freed] = KEYS[LOCKS + i]
  else
    unsettled[#unsettled + 1] = i
  end
end
if freed > 0 then
  call('DEL', unpack(values, 1, freed))
  if ledger then call('HDEL', ledger, unpack(values, 1, freed)) end
  if freed == count then return '' end
end

-- The clock moves on to a fence above every one before it.
local time = call('TIME')
local micros = time[1] * 1000000 + time[2]
local now, fence = math.floor(micros / 1000), math.max(last + 1, seen + 1, micros)
local paused = now < graceEnd

-- Each entry of the ledger is a copy of a lock's value that cannot be evicted.
local entries, replies = ledger and {}, {}

if lastRewrite > lastFree then
  call('PERSIST', KEYS[1]) -- a full Redis checks only a script's first write
  -- On a quorum, a slow node can get a holder's fence together with its release or
  -- its mark. So the values are read after the frees, and each serves one rewrite.
  values = call('MGET', unpack(KEYS, LOCKS + lastFree + 1, LOCKS + lastRewrite))
  local rewritten = {}
  for i = lastFree + 1, lastRewrite do
    local value, id, new = values[i - lastFree], ARGV[IDS + i], ARGV[VALUES + i]
    if value and not (lined[i] or rewritten[id]) and sub(value, ID) == id then
      rewritten[id] = true
      call('SET', KEYS[LOCKS + i], new, 'PX', ARGV[TERMS + i])
      if #new == #value then fence = math.max(fence, sub(new, 5, ID - 2) + 0) end -- only its fence has changed
      if ledger then
        entries[#entries + 1] = KEYS[LOCKS + i]
        entries[#entries + 1] = string.format('%d rl1%s%s%s', now + ARGV[TERMS + i], sub(new, 4, ID - 1), #new > #value and 'done:' or '', id)
      end
    else
      unsettled[#unsettled + 1] = i
    end
  end
end

if lastExtend > lastTake then
  values = call('MGET', unpack(KEYS, LOCKS + lastTake + 1, LOCKS + lastExtend))
  for i = lastTake + 1, lastExtend do
    local value = values[i - lastTake]
    if value and sub(value, ID) == ARGV[IDS + i] then
      call('PEXPIRE', KEYS[LOCKS + i], ARGV[TERMS + i])
      if ledger then
        entries[#entries + 1] = KEYS[LOCKS + i]
        entries[#entries + 1] = string.format('%d %s', now + ARGV[TERMS + i], value)
      end
    else
      unsettled[#unsettled + 1] = i
    end
  end
end

-- The takes are of different keys, or all but one fail, so they share a fence.
local taken, stamp = fence, string.format('%016d', fence)
local head = 'rl1:' .. stamp .. ':'
local listed = ledger and lastTake > lastRewrite and call('HMGET', ledger, unpack(KEYS, LOCKS + lastRewrite + 1, LOCKS + lastTake))
local room = 8e6 -- for marks with their results, so that one reply is not huge
for i = lastRewrite + 1, lastTake do
  local id = ARGV[IDS + i]
  local value = head .. id
  local free = not (paused or lined[i] or listed and listed[i - lastRewrite])
  local set = free and try('SET', KEYS[LOCKS + i], value, 'NX', 'PX', ARGV[TERMS + i])
  if set and not set.err then
    if ledger then
      entries[#entries + 1] = KEYS[LOCKS + i]
      entries[#entries + 1] = string.format('%d %s', now + ARGV[TERMS + i], value)
    end
  else
    -- A mark answers a take, and so does another's hold if the take does not queue.
    local status, mark = room < 0 and 'again', ''
    value = not (status or lined[i]) and try('GET', KEYS[LOCKS + i])
    if type(value) ~= 'string' then -- settle must look
    elseif string.find(value, '^rl[12]:%d+:done:') then
      status, mark, room = 'done', value, room - #value
    elseif string.find(id, '^%S+ 1 0') and sub(value, -#id) ~= id then
      status = 'busy'
    end
    if status then
      local at = #replies
      replies[at + 1], replies[at + 2], replies[at + 3], replies[at + 4] = i, status, 0, mark
    else
      unsettled[#unsettled + 1] = i
    end
  end
end

if ledger then
  if #entries > 0 then call('HSET', ledger, unpack(entries)) end
  -- Only a mark or a crash leaves an entry to run out. Two samples for each
  -- rewrite keep those from outnumbering the live ones.
  local sample, over = call('HRANDFIELD', ledger, count == 0 and 512 or 1 + 2 * (lastRewrite - lastFree), 'WITHVALUES'), {}
  for i = 1, #sample, 2 do
    if (tonumber(string.match(sample[i + 1], '^%d+') or '') or 0) <= now then over[#over + 1] = sample[i] end
  end
  if #over > 0 then call('HDEL', ledger, unpack(over)) end
end

local linesUntil = last >= 0 and anyLine and tonumber(sub(clock, FENCES + 1)) or 0
for i = lastExtend + 1, count do unsettled[#unsettled + 1] = i end
if #unsettled > 0 then
  local groups, companion = {}, count
  for n, i in ipairs(unsettled) do
    local verb, a, b, companions, data = 'release', 0, 0, 0, ''
    if i > lastExtend then
      verb, a, b, companions, data = string.match(ARGV[TERMS + i], '^(%l+) (%d+) (%-?%d+) (%d+) (.*)')
    elseif i > lastRewrite then
      verb, a = i > lastTake and 'renew' or 'acquire', ARGV[TERMS + i]
    elseif i > lastFree then
      data = ARGV[VALUES + i]
      verb, a, b = sub(data, ID, ID + 4) == 'done:' and 'mark' or 'adopt', ARGV[TERMS + i], sub(data, 5, ID - 2)
    end
    groups[n] = {
      index = i, companion = companion, verb = verb, a = a + 0, b = b + 0, data = data,
      lock = KEYS[LOCKS + i], line = LINES and KEYS[LINES + i], cleared = CLEARED and KEYS[CLEARED + i], lined = lined[i],
      ARGV[IDS + i], unpack(ARGV, IDS + companion + 1, IDS + companion + companions),
    }
    companion = companion + companions
  end
  local leasedUntil
  fence, leasedUntil = settle(groups, replies, KEYS[1], ledger, gracePeriod, now, fence, paused, room)
  stamp, linesUntil = string.format('%016d', fence), math.max(linesUntil, leasedUntil)
  -- Another locker may just have begun a ledger. It must not bring back a mark that
  -- was revoked, or a parked key that was resumed. The backfill restores the rest.
  if withLedger == 'D' then call('HDEL', KEYS[#KEYS], unpack(KEYS, LOCKS + lastExtend + 1, LOCKS + count)) end
end

clock = stamp .. (last >= seen and sub(clock, 17, FENCES) or stamp .. stamp .. stamp)
if linesUntil >= now then clock = clock .. string.format('%d', linesUntil) end
-- A full Redis refuses the clock only if it has refused every write before, so
-- that no fence was given out.
local failure = try('SET', KEYS[1], clock).err
if failure then
  if not string.find(failure, 'OOM', 1, true) then return { err = failure } end
  clock = ''
end
return (#replies > 0 or fence ~= taken) and { clock, taken, replies } or clock
