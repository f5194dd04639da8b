-- One call applies a batch of lock operations. This file is the uncontended
-- path, which spends about one Redis command on each. What it cannot settle
-- goes on to line.lua, which is appended to it.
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
--         fence, then {index, status, a, b} for each of those}.

local OK, BUSY, QUEUED, DONE, LOST, FAILED = 0, 1, 2, 3, 4, 5
local HEADER = 4
local ID = 22 -- where the id starts in an exclusive holder's value
local FENCES = 64 -- the length of a clock with no lines

local KEYS, ARGV, call, sub = KEYS, ARGV, redis.call, string.sub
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

-- One read serves the frees and the clock, which comes last.
local values = { unpack(KEYS, 1, lastFree) }
values[lastFree + 1] = clock
if values[1] then values = call('MGET', unpack(values)) end
local stored = values[lastFree + 1]

local reply, unsettled = { '', 0 }, {}
local micros, fence, stamp -- stamp is the fence as text
local past, linesUntil -- the rest of the clock

-- tick moves on to a fence above every one before it.
local function tick()
  if fence then
    fence = fence + 1
    stamp = string.format('%016d', fence)
    return
  end
  local time, seen, last = call('TIME'), ARGV[3] + 0, stored and tonumber(sub(stored, 1, 16)) or -1
  micros = time[1] * 1000000 + time[2]
  fence = math.max(last + 1, seen + 1, micros, floor + 1)
  stamp = string.format('%016d', fence)
  past = last >= seen and sub(stored, 17, FENCES) or stamp .. stamp .. stamp
  linesUntil = stored and #stored > FENCES and tonumber(sub(stored, FENCES + 1)) or 0
  -- A restart empties the script cache. This caller has missed nothing, but
  -- another may have seen a fence in the gap. Callers who load the script a
  -- moment later must not replace that gap with their shorter one.
  if reloaded == 'true' and last >= seen then
    local from, to = tonumber(sub(past, 17, 32)), tonumber(sub(past, 33))
    if fence - last > to - from or fence - to > 60e6 then past = sub(past, 1, 16) .. sub(stored, 1, 16) .. stamp end
  end
end

-- finish stores the clock and returns the reply. A full Redis refuses this
-- write only if it refused every one before, so that no fence was given out.
local function finish()
  if stamp then
    local text = stamp .. past
    if linesUntil * 1000 + 1000 > micros then text = text .. string.format('%d', linesUntil) end
    local failure = redis.pcall('SET', clock, text).err
    if not failure then
      reply[1] = text
    elseif not string.find(failure, 'OOM', 1, true) then
      return { err = failure }
    end
  end
  return reply[3] and reply or reply[1]
end

-- An operation on a key that has a line must go through it. Where no key has
-- one, as when no lock waits or shares, the clock saves looking.
local lines, lined = nil, {}
local function nameLines()
  lines = { unpack(KEYS, count + 2) }
  if lines[1] then return end
  local prefix = #clock - #'%rl:clock'
  local head = sub(clock, 1, prefix) .. '%rl:line:'
  for i = 1, lastOther do lines[i] = head .. sub(KEYS[i], prefix + 1) end
end

if clock and lastTake > 0 and not (stored and #stored == FENCES) then
  nameLines()
  if call('EXISTS', unpack(lines, 1, lastTake)) > 0 then
    for i = 1, lastTake do lined[i] = lastTake == 1 or call('EXISTS', lines[i]) == 1 end
  end
end

local owned = 0
for i = 1, lastFree do
  if not lined[i] and values[i] and sub(values[i], ID) == ARGV[HEADER + i] then
    owned = owned + 1
    values[owned] = KEYS[i]
  elseif clock then
    unsettled[#unsettled + 1] = i
  else
    reply[#reply + 1] = { i, LOST, 0, 0 }
  end
end
if owned > 0 then call('DEL', unpack(values, 1, owned)) end

-- A call that only frees does not move the clock. An empty one is a heartbeat.
if clock and (count > lastFree or count == 0 or reloaded == 'true') then tick() end

for i = lastTake + 1, lastOther do unsettled[#unsettled + 1] = i end

-- The takes are of different keys, or all but one fail, so they share a fence.
if lastTake > lastFree then
  reply[2] = fence
  local head, try, lease = 'rl1:' .. stamp .. ':', redis.pcall, nil
  for i = lastFree + 1, lastTake do
    lease = ARGV[TAKES + i] or lease
    local set = not lined[i] and try('SET', KEYS[i], head .. ARGV[HEADER + i], 'NX', 'PX', lease)
    if not set or set.err then unsettled[#unsettled + 1] = i end
  end
end

if count > lastOther then
  values = call('MGET', unpack(KEYS, lastOther + 1, count))
  for n = 1, count - lastOther do
    local i = lastOther + n
    local id, lease, adopted = ARGV[HEADER + i], ARGV[EXTENDS + 2 * n - 1], ARGV[EXTENDS + 2 * n]
    if not values[n] or sub(values[n], ID) ~= id then
      reply[#reply + 1] = { i, LOST, 0, 0 }
    else
      call('PEXPIRE', KEYS[i], lease) -- first, as a full Redis lets it pass
      if adopted ~= '0' and adopted ~= sub(values[n], 5, ID - 2) then
        call('SET', KEYS[i], string.format('rl1:%016d:', adopted) .. id, 'PX', lease)
      end
    end
  end
end

if #unsettled == 0 then return finish() end
