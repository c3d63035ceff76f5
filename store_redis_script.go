package idempotency

import "github.com/redis/go-redis/v9"

// A redisScript is an index into redisScripts. A script that writes answers 1,
// or 0 for [ErrNotOwner]; one that reads answers a value and its PTTL, or an
// empty list. Each is right when run twice, as go-redis re-sends a command whose
// reply was lost.
type redisScript int

const (
	redisClaim redisScript = iota
	redisRenew
	redisFinish
	redisTakeOver
	redisDelete
	redisGet
	redisGetUnfinished
)

// redisPrelude reads the key into old, head and left, and refuses a value that
// parseRedisValue would refuse.
//
// Its function touch is a write that changes nothing, which has two uses. A
// replica refuses it, so no answer comes from stale data. And a server at
// maxmemory refuses only a script's first write, so an attempt that is under way
// can still be renewed and saved.
const redisPrelude = `
local key = KEYS[1]
local old, head, left = redis.call('GET', key), '', 0
if old then
  head = string.sub(old, 1, 18)
  local kind = string.sub(old, 1, 2)
  if kind == '\1u' and #old >= 36 then
    left = redis.call('PTTL', key)
    if left < 0 then return redis.error_reply('UNREADABLE it is unfinished but has no expiry') end
  elseif kind ~= '\1d' or #old < 18 then
    return redis.error_reply('UNREADABLE its value is corrupt, foreign or of a newer format')
  end
end
local function touch(answer)
  if old then redis.call('RENAMENX', key, key) else redis.call('PERSIST', key) end
  return answer
end
`

// redisPut replaces the value, even at maxmemory.
const redisPut = `
local function put(value)
  if redis.pcall('SET', key, value, 'PX', ARGV[2]).err then
    touch()
    redis.call('SET', key, value, 'PX', ARGV[2])
  end
  return 1
end
`

// redisClock reads the times of an unfinished value.
const redisClock = `
local function millis(at)
  local n = 0
  for i = at, at + 5 do n = n * 256 + string.byte(old, i) end
  return n
end
local function passed() return math.max(millis(19) - left, 0) end
`

var redisScripts = [...]struct{ source, hash any }{
	// ARGV: the unfinished value, its TTL.
	redisClaim: newRedisScript(redisPrelude + `
if old then return touch({old, left}) end
redis.call('SET', key, ARGV[1], 'PX', ARGV[2])
return {}`),

	// ARGV: the unfinished value, its TTL. The time from reading the old expiry to
	// setting the new one would be lost to the age, so both go by one reading of
	// the clock. Servers older than 7.0 lack PEXPIRETIME.
	redisRenew: newRedisScript(redisPrelude + redisPut + redisClock + `
if head ~= string.sub(ARGV[1], 1, 18) then return touch(0) end
local expires, time = redis.pcall('PEXPIRETIME', key), redis.call('TIME')
local now = tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)
left = type(expires) == 'number' and expires - now or redis.call('PTTL', key)
local age, bytes = millis(31) + passed(), ''
for _ = 1, 6 do
  bytes = string.char(age % 256) .. bytes
  age = math.floor(age / 256)
end
put(string.sub(ARGV[1], 1, 30) .. bytes .. string.sub(ARGV[1], 37))
redis.call('PEXPIREAT', key, string.format('%.0f', now + tonumber(ARGV[2])))
return 1`),

	// ARGV: the done value, its TTL. Every first run comes here, so the usual case
	// goes before the prelude.
	redisFinish: newRedisScript(`
local was = redis.call('GET', KEYS[1])
if was and #was >= 36 and string.sub(was, 1, 18) == '\1u' .. string.sub(ARGV[1], 3, 18)
  and not redis.pcall('SET', KEYS[1], ARGV[1], 'PX', ARGV[2]).err then return 1 end
` + redisPrelude + redisPut + `
if not old or head == '\1u' .. string.sub(ARGV[1], 3, 18) then return put(ARGV[1]) end
return touch(head == string.sub(ARGV[1], 1, 18) and 1 or 0)`),

	// ARGV: the unfinished value, its TTL, the head of the value to replace.
	redisTakeOver: newRedisScript(redisPrelude + redisPut + redisClock + `
if head == string.sub(ARGV[1], 1, 18) then return touch(1) end
if head ~= ARGV[3] or passed() < millis(25) then return touch(0) end
return put(ARGV[1])`),

	// ARGV: the head of the value to delete.
	redisDelete: newRedisScript(redisPrelude + `
if head ~= ARGV[1] then return touch(1) end
redis.call('DEL', key)
return 1`),

	redisGet: newRedisScript(redisPrelude + `
return touch(old and {old, left} or {})`),

	// Most keys in a listing are done, and their data is not worth fetching.
	redisGetUnfinished: newRedisScript(redisPrelude + `
return touch(string.sub(head, 2, 2) == 'u' and {old, left} or {})`),
}

// newRedisScript returns the two ways to name a script, boxed once to be used
// as arguments.
func newRedisScript(source string) struct{ source, hash any } {
	return struct{ source, hash any }{source, redis.NewScript(source).Hash()}
}

// command returns the command that runs the script on key.
func (s redisScript) command(byHash bool, key string, args ...any) []any {
	cmd := make([]any, 0, 4+len(args))
	if byHash {
		cmd = append(cmd, "evalsha", redisScripts[s].hash)
	} else {
		cmd = append(cmd, "eval", redisScripts[s].source)
	}
	return append(append(cmd, "1", key), args...)
}
