-- Reads what lockers keep about a master, after an optional change. What to
-- change is decided in Go, by pause.go and record.go.
--
--   KEYS  the clock; the grace key; the record; closed; longest
--   ARGV  nothing; or "pause" and until when in ms; or "record", the record
--         that the caller read, the one to replace it, and the grace period
--   Reply {the time in ms, the clock, the grace key, the record, closed's TTL}
--
-- closed and longest are how lockers of format version 1 learn of a pause, and
-- of how long they must wait for this release's holders.

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local values = redis.call('MGET', KEYS[1], KEYS[2], KEYS[3], KEYS[5])

if ARGV[1] then redis.call('PERSIST', KEYS[1]) end -- a full Redis checks only a script's first write

if ARGV[1] == 'pause' and not (string.find(values[2] or '', '^%-?%d+$') and values[2] + 0 >= ARGV[2] + 0) then
  values[2] = ARGV[2]
  redis.call('SET', KEYS[2], ARGV[2])
  if ARGV[2] - now > math.max(redis.call('PTTL', KEYS[4]), 0) then
    redis.call('SET', KEYS[4], '1', 'PX', string.format('%d', ARGV[2] - now))
  end
elseif ARGV[1] == 'record' and ARGV[2] == (values[3] or '') then
  values[3] = ARGV[3]
  redis.call('SET', KEYS[3], ARGV[3])
  if ARGV[4] + 0 >= (tonumber(values[4] or '') or 0) then
    redis.call('SET', KEYS[5], ARGV[4], 'PX', string.format('%d', ARGV[4] + 60000))
  end
end
return { now, values[1] or '', values[2] or '', values[3] or '', redis.call('PTTL', KEYS[4]) }
