-- One call applies a batch of lock operations. This file is the uncontended
-- path, which spends about one Redis command on each. What it cannot settle
-- goes on to line.lua, which the Go code inserts below. It is straight-line code
-- because Lua builds every function anew on each call.
--
-- Keys (format version 1)
--   lock    string  "rl1:<fence>:<id>"          an exclusive holder
--                   "rl1:<fence>:revoked:<id>"  one that may no longer renew
--                   "rl1:<fence>:done:<id>"     a KeepOnSuccess mark
--                   "rl1:readers", "rl1:semaphore"  held by those in the line
--                   anything else               a foreign holder
--   line    zset    waiters and shared holders; absent if there are none
--   clock   string  four fences: the last; the first since Redis lost data;
--                   and those on each side of a gap in which it may have.
--                   Then, while any line may exist, until when in ms.
--   A fence is 16 digits. An id is
--   "<locker>.<serial> <limit> <1 if it queues> <pid> <host> <route>".
--
-- Operations come in four runs: frees, takes, others, extends.
--   KEYS  each operation's lock; the clock; on a cluster, the line of each but
--         the extends. A bare call has the locks only, and so works in a
--         migrating slot.
--   ARGV  the number of frees; of takes; the latest fence that the caller has
--         seen here; "" or "<others> <extends> <floor for fences> <true if the
--         script was missing>"; each operation's id; then
--           for another     "<verb> <a> <b>": see line.lua
--           for an extend   its lease in ms, and a fence to adopt or 0
--           for a take      its lease; those left out repeat the one before
--   Reply the clock, or "" if it was not touched; the takes have its last
--         fence. If any operation did not simply succeed: {that, the takes'
--         fence, a list of {index, status, a, b}}.
--
-- On a cluster, one call may span a node's slots, as Redis lets a script with
-- no "#!" line do. It declares only the clock, and its ARGV starts with "span",
-- the number of KEYS, and those. Redis refuses each command whose key has left
-- or may have. What a span cannot settle it hands back, to be sent AGAIN alone.

local OK, BUSY, QUEUED, DONE, LOST, FAILED, AGAIN = 0, 1, 2, 3, 4, 5, 6
local HEADER = 4
local ID = 22 -- where the id starts in an exclusive holder's value
local FENCES = 64 -- the length of a clock with no lines

local KEYS, ARGV, call, try, sub = KEYS, ARGV, redis.call, redis.pcall, string.sub
local spans, callOnAll = ARGV[1] == 'span', call
if spans then
  KEYS, ARGV = { unpack(ARGV, 3, ARGV[2] + 2) }, { unpack(ARGV, ARGV[2] + 3) }
  callOnAll = function(command, ...)
    local each, run = { ... }, command == 'MGET' and redis.pcall or redis.call -- a refused read finds nothing
    for i = 1, #each do
      local answer = run(command, each[i])
      each[i] = type(answer) == 'table' and answer[1] or false
    end
    return each
  end
end
local others, extends, floor, reloaded = 0, 0, 0, 'false'
if ARGV[4] ~= '' then others, extends, floor, reloaded = string.match(ARGV[4], '(%d+) (%d+) (%d+) (%a+)') end
local lastFree = ARGV[1] + 0
local lastTake = lastFree + ARGV[2]
local lastOther = lastTake + others
local count = lastOther + extends
local OTHERS = HEADER + count - lastTake -- ARGV[OTHERS + i] is the sentence of operation i
local EXTENDS = OTHERS + lastOther
local TAKES = EXTENDS + 2 * extends - lastFree
local clock = KEYS[count + 1]

local function lineOf(i)
  if KEYS[count + 2] then return KEYS[count + 1 + i] end
  local prefix = #clock - #'%rl:clock'
  return sub(clock, 1, prefix) .. '%rl:line:' .. sub(KEYS[i], prefix + 1)
end

local exceptions, unsettled = {}, {}

-- One read serves the frees and the clock.
local values = callOnAll('MGET', clock or KEYS[1], unpack(KEYS, 1, lastFree))
local stored = clock and values[1]

-- An operation on a key that has a line must go through it. Where no key has
-- one, as when no lock waits or shares, the clock saves looking.
local lined = {}
if spans then
  for i = 1, lastTake do lined[i] = try('EXISTS', lineOf(i)) ~= 0 end
elseif clock and lastTake > 0 and not (stored and #stored == FENCES) then
  local lines = {}
  for i = 1, lastTake do lines[i] = lineOf(i) end
  if call('EXISTS', unpack(lines)) > 0 then
    for i = 1, lastTake do lined[i] = lastTake == 1 or call('EXISTS', lines[i]) == 1 end
  end
end

-- The frees.
local owned = 0
for i = 1, lastFree do
  if not lined[i] and values[i + 1] and sub(values[i + 1], ID) == ARGV[HEADER + i] then
    owned = owned + 1
    values[owned] = KEYS[i]
  elseif clock then
    unsettled[#unsettled + 1] = i
  else
    exceptions[#exceptions + 1] = { i, LOST, 0, 0 }
  end
end
if owned > 0 then callOnAll('DEL', unpack(values, 1, owned)) end
if count > 0 and owned == count and reloaded == 'false' then return '' end

-- The extends.
if count > lastOther then
  values = callOnAll('MGET', unpack(KEYS, lastOther + 1, count))
  for n = 1, count - lastOther do
    local i = lastOther + n
    local id, lease, adopted = ARGV[HEADER + i], ARGV[EXTENDS + 2 * n - 1], ARGV[EXTENDS + 2 * n]
    if not values[n] or sub(values[n], ID) ~= id then
      exceptions[#exceptions + 1] = { i, spans and AGAIN or LOST, 0, 0 }
    else
      call('PEXPIRE', KEYS[i], lease) -- first, as a full Redis lets it pass
      if adopted ~= '0' and adopted ~= sub(values[n], 5, ID - 2) then
        call('SET', KEYS[i], string.format('rl1:%016d:', adopted) .. id, 'PX', lease)
      end
    end
  end
end
if not clock then return { '', 0, exceptions } end

-- The clock moves on to a fence above every one before it.
local time, seen, last = call('TIME'), ARGV[3] + 0, stored and tonumber(sub(stored, 1, 16)) or -1
local micros = time[1] * 1000000 + time[2]
local fence = math.max(last + 1, seen + 1, micros, floor + 1)
local stamp = string.format('%016d', fence) -- the fence as text
local past = last >= seen and sub(stored, 17, FENCES) or stamp .. stamp .. stamp
local linesUntil = stored and #stored > FENCES and tonumber(sub(stored, FENCES + 1)) or 0

-- Running lockers move the clock every second, and a restart empties the script
-- cache. After either sign, this caller has missed nothing but another may have
-- seen a fence in the gap. Those who reload the script a moment later must not
-- replace that gap with their shorter one.
local gap = fence - last > 1.5e6
if not gap and reloaded == 'true' then
  local from, to = tonumber(sub(past, 17, 32)), tonumber(sub(past, 33))
  gap = fence - last > to - from or fence - to > 5e6
end
if gap and last >= seen then past = sub(past, 1, 16) .. sub(stored, 1, 16) .. stamp end

for i = lastTake + 1, lastOther do unsettled[#unsettled + 1] = i end

-- The takes are of different keys, or all but one fail, so they share a fence.
local taken, head, ms = fence, 'rl1:' .. stamp .. ':', nil
for i = lastFree + 1, lastTake do
  ms = ARGV[TAKES + i] or ms
  if spans and not lined[i] then
    -- The slot's own clock, which migrates with it, must pass this fence too.
    local own = string.match(lineOf(i), '^.-%%rl:{%d+}') .. 'clock'
    local was = call('GET', own) or string.rep('0', 16) .. stamp .. stamp .. stamp
    lined[i] = sub(was, 1, 16) >= stamp or try('SET', own, stamp .. sub(was, 17)).err
  end
  local set = not lined[i] and try('SET', KEYS[i], head .. ARGV[HEADER + i], 'NX', 'PX', ms)
  if not set or set.err then unsettled[#unsettled + 1] = i end
end

if spans then
  for _, i in ipairs(unsettled) do exceptions[#exceptions + 1] = { i, AGAIN, 0, 0 } end
elseif #unsettled > 0 then
  -- include line.lua
end

-- A full Redis refuses the clock only if it has refused every write before, so
-- that no fence was given out.
local text = stamp .. past
if (linesUntil + 1) * 1000 > micros then text = text .. string.format('%d', linesUntil) end
local failure = try('SET', clock, text).err
if failure then
  if not string.find(failure, 'OOM', 1, true) then return { err = failure } end
  text = ''
end
return #exceptions == 0 and text or { text, taken, exceptions }
