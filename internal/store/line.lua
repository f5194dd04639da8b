-- The contended path, which runs inside batch.lua. It settles one operation
-- at a time, and each may run twice or late without harm.
--
-- A line is five sorted tables in one zset, so that it is one key to expire
-- and to migrate. An entry's member is the table's letter and an id; its score
-- is the table's base plus its number.
--
--   a waiter          LEASE and PLACE
--   a shared holder   LEASE and FENCE; LIMIT on a semaphore; perhaps REVOKED
--   a barred id       LEASE alone: released, so its late acquire must fail
--
-- A waiter or holder is told of a change by "<fence> <serial> <lock>" on its
-- locker's inbox. A fence is a grant; 0 means "look again".

local PLACE = { letter = 'p', base = -9e15, min = '-9e15', max = '(-2e15' }
local LEASE = { letter = 'e', base = -2e15, min = '-2e15', max = '(-1e15' }
local LIMIT = { letter = 'l', base = -1e15, min = '-1e15', max = '(-1e14' }
local REVOKED = { letter = 'r', base = -1e14 }
local FENCE = { letter = 'f', base = 0, min = '0', max = '+inf' }
local READERS, SEMAPHORE = 'rl1:readers', 'rl1:semaphore'

local now = math.floor(micros / 1000)

-- The operation in hand: its keys, and the lock's value (false when free).
-- An exclusive holder or a mark also has an owner's id, a fence and a state.
local lock, line, hasLine, value, owner, held, state

-- Lua's own conversion would round a 16-digit number.
local function digits(n) return string.format('%d', n) end

local function tick()
  fence = fence + 1
  stamp = string.format('%016d', fence)
end

local function get(tbl, id)
  local score = hasLine and call('ZSCORE', line, tbl.letter .. id)
  return score and tonumber(score) - tbl.base
end

local function put(tbl, id, n)
  call('ZADD', line, digits(tbl.base + n), tbl.letter .. id)
  hasLine = true
end

local function size(tbl)
  return hasLine and call('ZCOUNT', line, tbl.min, tbl.max) or 0
end

-- ids lists a table from its lowest number: at most limit, and none above max.
local function ids(tbl, limit, max)
  if not hasLine then return {} end
  local found = call('ZRANGEBYSCORE', line, tbl.min, max and digits(tbl.base + max) or tbl.max, 'LIMIT', '0', limit)
  for i = 1, #found do found[i] = sub(found[i], 2) end
  return found
end

local function forget(id)
  if hasLine then call('ZREM', line, 'p' .. id, 'e' .. id, 'l' .. id, 'r' .. id, 'f' .. id) end
end

-- cover makes a key live until deadline, and never shortens its life.
local function cover(key, deadline)
  if call('PTTL', key) < deadline - now then call('PEXPIRE', key, digits(deadline - now)) end
end

local function lease(id, deadline)
  put(LEASE, id, math.max(deadline, get(LEASE, id) or 0))
  cover(line, deadline)
  linesUntil = math.max(linesUntil, deadline)
end

-- read notes the lock's value, and whose it is.
local function read(text)
  value, owner, held, state = text, nil, nil, nil
  if text and string.find(text, '^rl1:%d+:') then
    held, state, owner = tonumber(sub(text, 5, ID - 2)), string.match(text, '^(%l+):', ID), sub(text, ID)
    if state then owner = sub(owner, #state + 2) else state = 'held' end
  end
end

local function occupy(text, ms)
  call('SET', lock, text, 'PX', digits(ms))
  read(text)
end

local function isShared() return value == READERS or value == SEMAPHORE end

local function limitOf(id) return tonumber(string.match(id, ' (%d+) ')) end

-- A refused PUBLISH must not abort the script: the other side also polls.
local function tell(id, granted)
  local locker, serial = string.match(id, '^(%w+)%.(%w+)')
  local inbox = string.match(clock, '^(.*%%rl:)') .. 'inbox:' .. locker
  redis.pcall('PUBLISH', inbox, digits(granted) .. ' ' .. serial .. ' ' .. lock)
end

-- fits says whether one more holder may enter. A limit of 0 is a reader. A
-- shared value with no holder in the line is not ours to join.
local function fits(limit)
  if not value then return true end
  if limit == 0 then return value == READERS and size(FENCE) > 0 end
  if limit == 1 or value ~= SEMAPHORE then return false end
  local strictest = ids(LIMIT, '1')[1]
  return strictest and size(FENCE) < math.min(limit, get(LIMIT, strictest))
end

local function grant(id, deadline)
  local limit = limitOf(id)
  tick()
  if limit == 1 then
    occupy('rl1:' .. stamp .. ':' .. id, deadline - now)
    forget(id)
    return fence
  end
  if value then cover(lock, deadline) else occupy(limit == 0 and READERS or SEMAPHORE, deadline - now) end
  lease(id, deadline)
  put(FENCE, id, fence)
  if limit > 1 then put(LIMIT, id, limit) end
  call('ZREM', line, PLACE.letter .. id)
  return fence
end

-- admit lets waiters in from the head, for as long as they fit. A grant
-- inherits the waiter's deadline, which the waiter knows however late it hears.
local function admit()
  while hasLine do
    local id = ids(PLACE, '1')[1]
    if not id then return end
    if fits(limitOf(id)) then
      tell(id, grant(id, get(LEASE, id)))
      if not isShared() then return end
    elseif state == 'done' then
      forget(id)
      tell(id, 0)
    else
      return
    end
  end
end

-- vacate passes the lock on, or deletes it. It does not delete first: in a
-- migrating slot a deleted key cannot be written again.
local function vacate()
  read(false)
  admit()
  if not value then call('DEL', lock) end
end

-- leave removes entries from the line; the last shared holder frees the lock.
local function leave(list)
  local shared = #list > 0 and isShared() and size(FENCE) > 0
  for _, id in ipairs(list) do forget(id) end
  if shared and size(FENCE) == 0 then vacate() end
end

-- open reads operation i's key and brings it up to date.
local function open(i)
  if lock == KEYS[i] then return end -- the operation before left it so
  lock, line = KEYS[i], lineOf(i)
  read(call('GET', lock))
  hasLine = lined[i] or call('EXISTS', line) == 1
  leave(ids(LEASE, '-1', now))
  if not isShared() then
    if state == 'held' then return end -- nobody shares it, or can enter
    leave(ids(FENCE, '-1'))
  end
  admit()
end

-- A full Redis checks only a script's first write, and lets this one pass.
-- After it, those who hold a key, or wait for one, can go on.
local writable
local function allowWrites() writable = writable or call('PERSIST', clock) end

local verbs = {}

-- keep extends the lease of a holder or a waiter, and never creates one.
-- A shared holder adopts the fence, unless that is 0.
function verbs.keep(id, ms, adopted)
  if owner == id and state == 'held' then
    cover(lock, now + ms)
    return OK, held
  end
  local place = get(PLACE, id)
  if place then
    lease(id, now + ms)
    return QUEUED, place, call('PTTL', lock)
  end
  local share = get(FENCE, id)
  if share and not get(REVOKED, id) then
    cover(lock, now + ms)
    lease(id, now + ms)
    if adopted > 0 then put(FENCE, id, adopted) end
    return OK, share
  end
  return state == 'done' and DONE or LOST
end

function verbs.acquire(id, ms)
  if owner == id or get(LEASE, id) then return verbs.keep(id, ms, 0) end
  if state == 'done' then return DONE end
  if fits(limitOf(id)) and size(PLACE) == 0 then return OK, grant(id, now + ms) end
  if not string.find(id, '^%S+ %d+ 1') then return BUSY end
  allowWrites()
  tick()
  lease(id, now + ms)
  put(PLACE, id, fence)
  return QUEUED, fence, call('PTTL', lock)
end

-- release ends id's hold or wait. It marks the key done for keep ms, and bars
-- the id for bar ms; either may be 0.
function verbs.release(id, keep, bar)
  local status = LOST
  if owner ~= id then
    if get(FENCE, id) and not get(REVOKED, id) then status = OK end
    leave({ id })
    admit()
  elseif state == 'held' and keep > 0 then
    status = OK
    tick()
    occupy('rl1:' .. stamp .. ':done:' .. id, keep)
    admit()
  elseif state ~= 'done' then
    if state == 'held' then status = OK end
    vacate()
  end
  if bar > 0 then lease(id, now + bar) end
  return status
end

-- revoke stops the renewal of the grant with this fence, or clears its mark.
function verbs.revoke(_, target)
  local id = owner
  if held ~= target then
    id = isShared() and hasLine and target > 0 and call('ZRANGEBYSCORE', line, digits(target), digits(target))[1]
    if not id then return LOST end
    id = sub(id, 2)
    put(REVOKED, id, 1)
  elseif state == 'done' then
    vacate()
    return OK
  else
    occupy(string.format('rl1:%016d:revoked:', held) .. id, math.max(call('PTTL', lock), 1))
  end
  tell(id, 0)
  return OK
end

-- inspect returns the number of waiters, and {state, id, fence, age, ms left}
-- for each holder.
function verbs.inspect()
  local holders = {}
  local function add(how, id, since, left)
    holders[#holders + 1] = { how, id, since, math.max(now - math.floor(since / 1000), 0), left }
  end
  if owner then add(state, owner, held, call('PTTL', lock)) end
  for _, member in ipairs(ids(FENCE, '-1')) do
    add(get(REVOKED, member) and 'revoked' or 'held', member, get(FENCE, member), get(LEASE, member) - now)
  end
  if value and #holders == 0 then add('foreign', '', 0, call('PTTL', lock)) end
  return OK, size(PLACE), holders
end

local function settle(i)
  local verb, a, b = 'release', 0, 0
  if i > lastTake then
    verb, a, b = string.match(ARGV[OTHERS + i], '^(%a+) (%d+) (%d+)$')
  elseif i > lastFree then
    verb, a = 'acquire', ARGV[math.min(TAKES + i, #ARGV)]
  end
  if verb ~= 'acquire' then allowWrites() end
  open(i)
  return verbs[verb](ARGV[HEADER + i], tonumber(a), tonumber(b))
end

for _, i in ipairs(unsettled) do
  local ok, status, a, b = pcall(settle, i)
  if not ok then
    a = type(status) == 'table' and status.err or tostring(status)
    status, lock = FAILED, nil
  end
  exceptions[#exceptions + 1] = { i, status, a or 0, b or 0 }
end