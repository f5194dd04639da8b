-- Lockers pool what they know, so that after a loss of data each of them sits
-- out the longest lease that any of them held.
--
--   KEYS   longest: the longest lease in recent use, in ms
--          closed:  exists while nothing may be granted
--   ARGV   the caller's longest lease since its last call, or 0;
--          for how many ms the caller knows the server must stay closed
--   Reply  {the longest lease, the ms for which the server is closed}

local MEMORY = 60000 -- how long a lease is remembered after it could have ended

local lease, closeFor = tonumber(ARGV[1]), tonumber(ARGV[2])
local longest = tonumber(redis.call('GET', KEYS[1]) or 0)
local closed = math.max(redis.call('PTTL', KEYS[2]), 0)

if lease > 0 and lease >= longest then
  longest = lease
  redis.call('SET', KEYS[1], ARGV[1], 'PX', string.format('%d', lease + MEMORY))
end
if closeFor > closed then
  redis.call('SET', KEYS[2], '1', 'PX', ARGV[2])
end
return { longest, closed }
