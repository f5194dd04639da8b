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
--                   and those on each side of a gap in which it may have
--   A fence is 16 digits. An id is
--   "<locker>.<serial> <limit> <1 if it queues> <pid> <host> <route>".
--
-- Operations come in four runs: frees, takes, others, extends.
--   KEYS  each operation's lock; the line of each but the extends; the clock.
--         A bare call has the locks only, and so works in a migrating slot.
--   ARGV  the four counts; the latest fence that the caller has seen here;
--         a floor for later fences; 1 if the script was missing; each operation's id; then
--           for a take      its lease in ms
--           for another     "<verb> <a> <b>": see line.lua
--           for an extend   its lease, and a fence to adopt or 0
--   Reply the clock ("" if it was not touched); the fence of the takes; then
--         {index, status, a, b} for each operation that did not simply succeed.

local OK, BUSY, QUEUED, DONE, LOST, FAILED = 0, 1, 2, 3, 4, 5
local HEADER = 7
local ID = 22 -- where the id starts in an exclusive holder's value

local KEYS, ARGV, call, sub = KEYS, ARGV, redis.call, string.sub
local lastFree = tonumber(ARGV[1])
local lastTake = lastFree + tonumber(ARGV[2])
local lastOther = lastTake + tonumber(ARGV[3])
local count = lastOther + tonumber(ARGV[4])
local PARAM = HEADER + count - lastFree -- ARGV[PARAM + i] belongs to operation i
local clock = KEYS[count + lastOther + 1]

local reply, unsettled = { '', 0 }, {}
local fence, past, micros -- past is the clock without its last fence

-- tick returns a fence above every one before it, as text.
local function tick()
  if fence then
    fence = fence + 1
    return string.format('%016d', fence)
  end
  local time, stored, seen = call('TIME'), call('GET', clock), tonumber(ARGV[5])
  local last = stored and tonumber(sub(stored, 1, 16)) or -1
  micros = time[1] * 1000000 + time[2]
  fence = math.max(last + 1, seen + 1, micros, tonumber(ARGV[6]) + 1)
  local text = string.format('%016d', fence)
  past = last >= seen and sub(stored, 17) or text .. text .. text
  -- A restart empties the script cache. This caller has missed nothing, but
  -- another may have seen a fence in the gap. Callers who load the script a
  -- moment later must not replace that gap with their shorter one.
  if ARGV[7] == '1' and last >= seen then
    local from, to = tonumber(sub(past, 17, 32)), tonumber(sub(past, 33))
    if fence - last > to - from or fence - to > 60e6 then past = sub(past, 1, 16) .. sub(stored, 1, 16) .. text end
  end
  return text
end

-- finish stores the clock and returns the reply. A full Redis refuses this
-- write only if it refused every one before, so that no fence was given out.
local function finish(text)
  text = text .. past
  local stored = redis.pcall('SET', clock, text)
  if not stored.err then
    reply[1] = text
  elseif not string.find(stored.err, 'OOM', 1, true) then
    return stored
  end
  return reply
end

-- An operation on a key that has a line must go through it.
local lined = {}
if clock and lastTake > 0 and call('EXISTS', unpack(KEYS, count + 1, count + lastTake)) > 0 then
  for i = 1, lastTake do
    lined[i] = lastTake == 1 or call('EXISTS', KEYS[count + i]) == 1
  end
end

if lastFree > 0 then
  local values, owned, n = call('MGET', unpack(KEYS, 1, lastFree)), {}, 0
  for i = 1, lastFree do
    if not lined[i] and values[i] and sub(values[i], ID) == ARGV[HEADER + i] then
      n = n + 1
      owned[n] = KEYS[i]
    elseif clock then
      unsettled[#unsettled + 1] = i
    else
      reply[#reply + 1] = { i, LOST, 0, 0 }
    end
  end
  if n > 0 then call('DEL', unpack(owned)) end
end

-- A call that only frees has no use for the clock. An empty one is a heartbeat.
local stamp = clock and (count > lastFree or count == 0 or ARGV[7] == '1') and tick()

for i = lastTake + 1, lastOther do
  unsettled[#unsettled + 1] = i
end

-- The takes are of different keys, or all but one fail, so they share a fence.
if lastTake > lastFree then
  reply[2] = fence
  local head, try = 'rl1:' .. stamp .. ':', redis.pcall
  for i = lastFree + 1, lastTake do
    local set = not lined[i] and try('SET', KEYS[i], head .. ARGV[HEADER + i], 'NX', 'PX', ARGV[PARAM + i])
    if not set or set.err then unsettled[#unsettled + 1] = i end
  end
end

if count > lastOther then
  local values = call('MGET', unpack(KEYS, lastOther + 1, count))
  for n = 1, count - lastOther do
    local i, at = lastOther + n, PARAM + lastOther + 2 * n
    local id, lease, adopted = ARGV[HEADER + i], ARGV[at - 1], ARGV[at]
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

if #unsettled == 0 then
  return stamp and finish(stamp) or reply
end
