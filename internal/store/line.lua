-- The contended path. The Go code puts this file in front of batch.lua.
--
-- settle applies groups of operations, and each may run twice or late without harm.
-- A group is a list of distinct ids that have the same terms, and ask the same of one
-- key. It also has the index of its first id, and the index that its companions follow;
-- the verb, and its parameters a, b and data; and the names of the lock and, if they
-- are declared, of its line and its note of a cleared mark.
--
--   replies     gets the answers, as batch.lua describes them
--   clock       the clock's name
--   ledger      the ledger's name, where Redis may evict
--   grace       there, the grace period in ms
--   now, fence  the time in ms, and the highest fence so far
--   paused      nothing may be granted
--   room        how many more bytes of marks the replies may have
--
-- It returns the highest fence, and the end of the longest lease that it put in a line.
local function settle(groups, replies, clock, ledger, grace, now, fence, paused, room)
  local call, match, sub = redis.call, string.match, string.sub
  local format = string.format -- Lua's own conversion would round a 16-digit number
  local READERS, SEMAPHORE = 'rl1:readers', 'rl1:semaphore'

  -- A line is five sorted tables in one zset, so that it is one key to expire and
  -- to migrate. A member is a letter and an id, and its score a base plus a number.
  --
  --   p  PLACE + a fence      a waiter
  --   e  LEASE + its end      everyone; an id with nothing else is barred, so
  --                           that its late acquire fails
  --   l  LIMIT + its limit    a semaphore's holder
  --   r  REVOKED              a shared holder that may not renew
  --   f  its fence            a shared holder
  local PLACE, LEASE, LIMIT, REVOKED = -9e15, -2e15, -1e15, -1e14 + 1
  -- This id stands in for the shared holders of a line that was evicted, until
  -- each has either renewed or been cancelled.
  local EVICTED = 'evicted.0 1'

  -- budget is how many more entries this call may admit or remove on others'
  -- behalf, so that a long line does not block Redis. Later calls do the rest.
  local budget, linesUntil, writable = 200, 0, false

  -- A key is a table of what is known of one lock. open lists its fields.

  -- parse notes the lock's value, which is false when it is free.
  local function parse(key, value)
    local head, size, at = match(value or '', '^rl2(:%d+:done:)(%d+):()')
    if head then value = 'rl1' .. head .. sub(value, at, at + size - 1) end -- a mark, less its result
    key.value, key.shared, key.owner, key.fence, key.state = value, value == READERS or value == SEMAPHORE, nil, nil, nil
    local number, rest = match(value or '', '^rl1:(%d+):()')
    if number and #number == 16 then
      local state, owner = match(value, '^(%l+):()', rest)
      key.owner, key.fence, key.state = sub(value, owner or rest), number, state or 'held'
    end
  end

  local function write(key, value, deadline)
    call('SET', key.lock, value, 'PX', format('%d', deadline > now and deadline - now or 1))
    key.ends = deadline
    parse(key, value)
  end

  local function endOf(key)
    key.ends = key.ends or now + call('PTTL', key.lock)
    return key.ends
  end

  -- keep makes the lock live until deadline, and never shortens it.
  local function keep(key, deadline)
    if endOf(key) < deadline then
      call('PEXPIRE', key.lock, format('%d', deadline - now))
      key.ends = deadline
    end
  end

  -- tell sends "<fence> <serial> <lock>" to the inbox of id's locker. A fence is
  -- a grant, and 0 means "look again". A refusal must not abort the script.
  local function tell(key, id, granted)
    local locker, serial = match(id, '^(%w+)%.(%w+)')
    redis.pcall('PUBLISH', match(clock, '^.-%%rl:') .. 'inbox:' .. locker, format('%d ', granted) .. serial .. ' ' .. key.lock)
  end

  -- flush writes what add has gathered. One command for many members costs much less
  -- than one for each.
  local function flush(key)
    call('ZADD', key.line, unpack(key.added))
    if call('PTTL', key.line) < key.leased - now then call('PEXPIRE', key.line, format('%d', key.leased - now)) end
    key.added, linesUntil = nil, math.max(linesUntil, key.leased)
  end

  -- line runs a command on the key's line, and returns false if it has none.
  local function line(key, command, ...)
    if key.added then flush(key) end
    return key.lined and call(command, key.line, ...)
  end

  -- add puts id in the line until deadline, and in one more table if that is given.
  local function add(key, id, deadline, letter, score)
    if deadline > key.leased then key.leased = deadline end
    local added = key.added or {}
    local n = #added
    key.added, key.lined, added[n + 1], added[n + 2] = added, true, format('%d', LEASE + deadline), 'e' .. id
    if letter then added[n + 3], added[n + 4] = format('%d', score), letter .. id end
  end

  -- members names the ids in each of the lettered tables: all in the first, and so on.
  local function members(ids, letters)
    local names, count = {}, #ids
    for column = 0, #letters - 1 do
      local letter = sub(letters, column + 1, column + 1)
      for n = 1, count do names[column * count + n] = letter .. ids[n] end
    end
    return names
  end

  -- scores returns those members' scores, with false or nil for one that is not there.
  local function scores(key, ids, letters)
    return key.lined and line(key, 'ZMSCORE', unpack(members(ids, letters))) or {}
  end

  local function holders(key)
    key.holders = key.holders or line(key, 'ZCOUNT', '0', '+inf') or 0
    return key.holders
  end

  -- fits says whether one more holder may enter. A limit of 0 is a reader. A
  -- shared value with no holder in the line is not ours to join.
  local function fits(key, limit)
    if not key.value then return true end
    if limit == '1' or key.value ~= (limit == '0' and READERS or SEMAPHORE) or holders(key) == 0 then return false end
    if limit == '0' then return true end
    key.limit = key.limit or match(line(key, 'ZRANGEBYSCORE', '-1e15', '(-1e14', 'LIMIT', '0', '1')[1] or ' 0', ' (%d+)') + 0
    return key.holders < math.min(key.limit, limit + 0)
  end

  -- grant makes id a holder until deadline, with a new fence unless it has one.
  local function grant(key, id, limit, deadline, number)
    if not number then fence, number = fence + 1, fence + 1 end
    if limit == '1' and not key.shared then
      write(key, format('rl1:%016d:', number) .. id, deadline)
      return number
    end
    if key.value then keep(key, deadline) else write(key, limit == '0' and READERS or SEMAPHORE, deadline) end
    key.holders = holders(key) + 1
    add(key, id, deadline, 'f', number)
    if limit ~= '0' then
      add(key, id, deadline, 'l', LIMIT + limit)
      key.limit = key.limit and math.min(key.limit, limit + 0)
    end
    return number
  end

  -- admit lets waiters in from the head, for as long as they fit, or sends them
  -- away from a mark. A grant inherits the waiter's deadline, which the waiter
  -- knows however late it hears. A lock that nobody takes over is deleted, but
  -- only afterwards: in a migrating slot a deleted key cannot be written again.
  local function admit(key, vacated)
    if vacated then
      parse(key, false)
      key.holders = 0
      if ledger then call('HDEL', ledger, key.lock) end
    end
    while key.lined and key.awaited ~= false and (key.state == 'done' or not (key.state or paused)) do
      local id, limit = match(line(key, 'ZRANGE', '0', '0')[1] or '', '^p(%S+ (%d+).*)')
      local done = key.state == 'done'
      key.awaited = id ~= nil
      if not (id and (done or fits(key, limit))) then break end
      local deadline = (line(key, 'ZSCORE', 'e' .. id) or LEASE) - LEASE
      local alive = deadline > now
      if budget <= 0 and (key.value or not alive) then -- a free key always passes to one waiter
        tell(key, id, 0) -- its look goes on from here
        break
      end
      budget = budget - 1
      local granted = alive and not done and grant(key, id, limit, deadline)
      if granted and key.shared then line(key, 'ZREM', 'p' .. id) else line(key, 'ZREM', 'p' .. id, 'e' .. id) end
      if alive then tell(key, id, granted or 0) end
    end
    if vacated and not key.value then call('DEL', key.lock) end
  end

  -- leave takes the ids out of the line. It returns which of them were shared holders,
  -- and which were revoked. The last shared holder frees the lock.
  local function leave(key, ids)
    local before, left = key.shared and holders(key) or 0, 0
    local held = before > 0 and scores(key, ids, 'f') or {}
    local revoked = before > 0 and line(key, 'ZCOUNT', '(-1e14', '(0') > 0 and scores(key, ids, 'r')
    for n = 1, #ids do
      if held[n] then left = left + 1 end
    end
    -- Each member costs a search, so only the tables that can have one are named.
    local letters = 'e' .. (left < #ids and 'p' or '') .. (left > 0 and (key.value == SEMAPHORE and 'fl' or 'f') or '') .. (revoked and 'r' or '')
    line(key, 'ZREM', unpack(members(ids, letters)))
    if left > 0 then key.holders, key.limit = before - left, nil end
    if left > 0 and left == before then admit(key, true) end
    return held, revoked
  end

  -- open reads a key, puts back what was evicted, and drops what has run out.
  local function open(group)
    local key = {
      lock = group.lock, line = group.line, lined = group.lined or group.line and call('EXISTS', group.line) == 1,
      value = nil, shared = nil, ends = nil,  -- the lock's value, whether that is a shared one, and when it expires
      owner = nil, fence = nil, state = nil,  -- of an exclusive holder, a parking or a mark
      holders = nil, limit = nil,             -- of shared holders: how many, and their strictest limit
      awaited = nil,                          -- whether the line has a waiter, once admit has looked
      added = nil, leased = 0,                -- what add has gathered, and the end of its longest lease
    }
    local start = call('GETRANGE', key.lock, '0', '2047') -- a mark's result can be long
    parse(key, start ~= '' and start or call('GET', key.lock))
    if ledger and not key.value then
      local deadline, value = match(call('HGET', ledger, key.lock) or '', '^(%d+) (.*)')
      if deadline and deadline + 0 > now then write(key, value, deadline + 0) end
    end
    if ledger and key.shared and key.line and holders(key) == 0 then
      grant(key, EVICTED, key.value == READERS and '0' or '1', math.min(endOf(key), now + grace), 0)
      key.leased = endOf(key)
    end
    if not key.lined then return key end
    if not key.shared and key.state ~= 'held' then
      line(key, 'ZREMRANGEBYSCORE', '-1e15', '+inf') -- shared holders whose lock is gone
    end
    -- Joining the queue behind an exclusive holder, or handing the key on, need not look
    -- for what has run out: admit drops a dead waiter when it reaches the head.
    local queueMoves = key.state == 'held' and (group.verb == 'acquire' or group.verb == 'release' and group.b == 0)
    if not queueMoves then
      local over = line(key, 'ZRANGEBYSCORE', '-2e15', format('%d', LEASE + now), 'LIMIT', '0', budget > 1 and format('%d', budget) or '1')
      for n = 1, #over do over[n] = sub(over[n], 2) end
      budget = budget - #over
      if #over > 0 then leave(key, over) end
    end
    return key
  end

  -- isStoodIn says whether id may be one of the shared holders that EVICTED stands in for.
  local function isStoodIn(key, id)
    local limit = match(id, ' (%d+)')
    return limit ~= '1' and key.value == (limit == '0' and READERS or SEMAPHORE) and line(key, 'ZSCORE', 'f' .. EVICTED)
  end

  -- A verb answers for one id with a status, and perhaps a and b. One that confirms
  -- a grant sets key.confirmed, for the ledger.

  -- renew extends the lease of a holder or a waiter for a ms, and creates none. b is
  -- a holder's fence, if the caller knows it. The rest are the id's scores in "epfr".
  local function renew(key, op, id, ends, place, number, revoked)
    local deadline = now + op.a
    if key.owner == id and key.state == 'revoked' or revoked then return 'revoked' end
    if place or number then add(key, id, math.max(deadline, (ends or LEASE) - LEASE)) end
    if place then
      if paused and not key.value then return 'paused' end
      return 'queued', place - PLACE, key.value and endOf(key) - now or -1
    elseif key.state == 'done' then
      if room < 0 then return 'again' end
      local mark = call('GET', key.lock)
      room = room - #mark
      return 'done', nil, mark
    elseif key.owner == id and key.state == 'held' then
      number = key.fence
    elseif not number then
      if not (ledger and op.b > 0 and not ends and isStoodIn(key, id)) then return 'lost' end
      number = grant(key, id, match(id, ' (%d+)'), deadline, op.b)
    end
    keep(key, deadline)
    key.confirmed = true
    return 'ok', number + 0
  end

  -- acquire grants the key for a ms, or a place in its line if the id queues: the last,
  -- or b if that is given. An id that the key knows already is a repeated or a late one.
  local function acquire(key, op, id, known, limit, queues)
    if known or key.owner == id or key.state == 'done' then return renew(key, op, id, unpack(scores(key, { id }, 'epfr'))) end
    if (paused or not key.awaited) and fits(key, limit) then
      if paused then return 'paused' end
      key.confirmed = true
      return 'ok', grant(key, id, limit, now + op.a)
    end
    if queues ~= '1' then return 'busy' end
    writable = writable or call('PERSIST', clock) -- see apply
    fence, key.awaited = fence + 1, true
    local place = op.b > 0 and op.b or fence
    add(key, id, now + op.a, 'p', PLACE + place)
    return 'queued', place, key.value and endOf(key) - now or -1
  end

  -- release ends a hold or a wait, and bars the id for b ms. The rest is what leave said of it.
  local function release(key, op, id, held, revoked)
    if key.owner == id and key.state ~= 'done' then
      held, revoked = true, key.state == 'revoked'
      admit(key, true)
    end
    if op.b > 0 then add(key, id, now + op.b) end
    held = held or ledger and isStoodIn(key, id)
    return held and (revoked and 'revoked' or 'ok') or 'lost'
  end

  -- The verbs that few calls have are branches of one function, as Lua builds
  -- every function anew on each call.
  local function other(key, op, id)
    local verb, holds = op.verb, key.owner == id and key.state == 'held'
    local cleared -- the note of the newest mark that was cleared
    if op.cleared then
      local note, ends = call('GET', op.cleared), now + call('PTTL', op.cleared)
      if ledger and not note then ends, note = match(call('HGET', ledger, op.cleared) or '', '^(%d+) (.*)') end
      local number, owner = match(note or '', '^(%d+) (.*)')
      cleared = number and { fence = number + 0, owner = owner, ends = ends + 0 }
    end

    -- adopt is renew for a quorum's holder, whose fence becomes b on every node.
    if verb == 'adopt' then
      fence = math.max(fence, op.b)
      if holds then
        write(key, format('rl1:%016d:', op.b) .. id, now + op.a)
      else
        line(key, 'ZADD', 'XX', format('%d', op.b), 'f' .. id)
      end
      return renew(key, op, id, unpack(scores(key, { id }, 'epfr')))

    -- mark makes the key answer "done" for a ms, with data as its value. The work
    -- has succeeded, so a holder that has lost the key marks it too, unless another
    -- has it; the status is then "done".
    elseif verb == 'mark' then
      if key.value and key.owner ~= id then return 'lost' end
      if key.state == 'done' then return 'ok' end
      write(key, op.data, now + op.a)
      key.confirmed = true
      admit(key)
      return holds and 'ok' or 'done'

    -- park leaves the key to the id in data for a ms, unless that is barred, and bars
    -- the holder's for b ms.
    elseif verb == 'park' then
      if holds and not scores(key, { op.data }, 'e')[1] then
        write(key, 'rl1:' .. key.fence .. ':parked:' .. op.data, now + op.a)
        key.confirmed = true
      end
      if op.b > 0 then add(key, id, now + op.b) end
      return key.owner == op.data and 'ok' or 'lost'

    -- resume grants for a ms a key that is parked under the name in data.
    elseif verb == 'resume' then
      if paused then return 'paused' end
      local found = scores(key, { id }, 'epfr')
      if key.state == 'parked' and match(key.owner, '^%w+') == match(op.data, '^%w+') and not found[1] then
        grant(key, id, '1', now + op.a)
      end
      return renew(key, op, id, unpack(found))

    -- revoke stops the renewal of the grant with fence b. If that is parked or a
    -- mark it frees the key, as nobody is running.
    elseif verb == 'revoke' then
      if key.fence ~= format('%016d', op.b) then
        local member = key.shared and op.b > 0 and (line(key, 'ZRANGEBYSCORE', format('%d', op.b), format('%d', op.b)) or {})[1]
        if not member then return 'lost' end
        line(key, 'ZADD', format('%d', REVOKED), 'r' .. sub(member, 2))
        tell(key, sub(member, 2), 0)
      elseif key.state == 'done' or key.state == 'parked' then
        admit(key, true)
      else
        write(key, 'rl1:' .. key.fence .. ':revoked:' .. key.owner, endOf(key))
        key.confirmed = true
        tell(key, key.owner, 0)
      end
      return 'ok'

    -- clear removes from a node of a quorum the mark of the id in data, whose fence is
    -- b, or an older one. It notes the newest for a ms, as a node that is away still
    -- has the mark.
    elseif verb == 'clear' then
      if key.state == 'done' and (key.owner == op.data or key.fence + 0 <= op.b) then admit(key, true) end
      local note, ends = format('%d ', op.b) .. op.data, math.max(now + op.a, cleared and cleared.ends or 0)
      if cleared and cleared.fence > op.b then note = format('%d ', cleared.fence) .. cleared.owner end
      call('SET', op.cleared, note, 'PX', format('%d', ends - now))
      if ledger then call('HSET', ledger, op.cleared, format('%d ', ends) .. note) end
      return 'ok'
    end

    -- inspect returns the number of waiters, and {state, id, fence, age, ms left}
    -- for up to a holders with fences above b. It copies to the ledger what nobody renews.
    admit(key)
    key.confirmed = key.state == 'done' or key.state == 'parked'
    local list = {}
    local function describe(state, who, number, left)
      list[#list + 1] = { state, who, number, math.max(now - math.floor(number / 1000), 0), left }
    end
    if key.owner then describe(key.state, key.owner, key.fence + 0, endOf(key) - now) end
    for _, member in ipairs(line(key, 'ZRANGEBYSCORE', format('(%d', op.b), '+inf', 'LIMIT', '0', format('%d', op.a)) or {}) do
      local ends, number, revoked = unpack(scores(key, { sub(member, 2) }, 'efr'))
      describe(revoked and 'revoked' or 'held', sub(member, 2), number + 0, ends - LEASE - now)
    end
    if key.value and #list == 0 and op.b == 0 then
      describe(sub(key.value, 1, 4) == 'rl1:' and not key.shared and 'malformed' or 'foreign', '', 0, endOf(key) - now)
    end
    if cleared then
      describe('cleared', cleared.owner, cleared.fence, 0)
      if ledger then call('HSET', ledger, op.cleared, format('%d %d ', cleared.ends, cleared.fence) .. cleared.owner) end
    end
    return 'ok', line(key, 'ZCOUNT', '-inf', '(-2e15') or 0, list
  end

  -- apply answers for each of a group's ids, after it has read what they all need.
  local key -- of the group before, which is often the same
  local function apply(group)
    local verb, count = group.verb, #group
    -- A full Redis checks only a script's first write, and lets this one pass.
    -- After it, those who hold a key, or wait for one, can go on.
    writable = writable or (verb ~= 'acquire' or ledger) and call('PERSIST', clock)
    if not (key and key.lock == group.lock) then key = open(group) end

    local found, revoked, limit, queues, firstStatus, firstA, firstB
    if verb == 'release' and (count > 1 or key.owner ~= group[1]) then
      found, revoked = leave(key, group)
      admit(key)
    elseif verb == 'acquire' or verb == 'renew' then
      admit(key)
      found, limit, queues = scores(key, group, verb == 'renew' and 'epfr' or 'e'), match(group[1], '^%S+ (%d+) (%d)')
    end
    for n = 1, count do
      local id, status, a, b = group[n], nil, nil, nil
      if verb == 'acquire' then
        status, a, b = acquire(key, group, id, found[n], limit, queues)
      elseif verb == 'release' then
        status = release(key, group, id, found and found[n], revoked and revoked[n])
      elseif verb == 'renew' then
        status, a, b = renew(key, group, id, found[n], found[count + n], found[2 * count + n], found[3 * count + n])
      else
        status, a, b = other(key, group, id)
      end
      if n == 1 or status ~= firstStatus or a ~= (firstA and firstA + n - 1) or b ~= firstB then
        local at = #replies
        replies[at + 1], replies[at + 2], replies[at + 3], replies[at + 4] = n == 1 and group.index or group.companion + n - 1, status, a or 0, b or 0
        if n == 1 then firstStatus, firstA, firstB = status, a, b end
      end
    end
    if key.added then flush(key) end
    -- A hand-off is not copied to the ledger until its waiter confirms it: a
    -- locker that keeps no ledger would leave it there.
    if ledger and key.confirmed then call('HSET', ledger, key.lock, format('%d ', endOf(key)) .. key.value) end
    key.confirmed = nil
  end

  for _, group in ipairs(groups) do
    local ok, failure = pcall(apply, group)
    if not ok then
      local at = #replies
      replies[at + 1], replies[at + 2], replies[at + 3], replies[at + 4] = group.index, 'failed', 0, type(failure) == 'table' and failure.err or tostring(failure)
      key = nil
    end
  end
  return fence, linesUntil
end

