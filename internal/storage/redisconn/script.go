package redisconn

import "github.com/redis/go-redis/v9"

// A script is an index into scripts. A script that writes answers 1,
// or 0 if it refuses the owner; one that reads answers a value and its PTTL, or an
// empty list. Each is right when run twice, as go-redis re-sends a command whose
// reply was lost.
type script int

const (
	claimScript script = iota
	renewScript
	finishScript
	takeOverScript
	deleteScript
	getScript
	getUnfinishedScript
)

// luaPrelude reads the key into old, head and left, and refuses a value that
// parseValue would refuse.
//
// Its function touch is a write that changes nothing, which has two uses. A
// replica refuses it, so no answer comes from stale data. And a server at
// maxmemory refuses only a script's first write, so an attempt that is under way
// can still be renewed and saved.
const luaPrelude = `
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

// luaPut replaces the value, even at maxmemory.
const luaPut = `
local function put(value)
  if redis.pcall('SET', key, value, 'PX', ARGV[2]).err then
    touch()
    redis.call('SET', key, value, 'PX', ARGV[2])
  end
  return 1
end
`

// luaClock reads the times of an unfinished value.
const luaClock = `
local function millis(at)
  local n = 0
  for i = at, at + 5 do n = n * 256 + string.byte(old, i) end
  return n
end
local function passed() return math.max(millis(19) - left, 0) end
`

var scripts = [...]struct{ source, hash any }{
	// ARGV: the unfinished value, its TTL.
	claimScript: newScript(luaPrelude + `
if old then return touch({old, left}) end
redis.call('SET', key, ARGV[1], 'PX', ARGV[2])
return {}`),

	// ARGV: the unfinished value, its TTL. The time from reading the old expiry to
	// setting the new one would be lost to the age, so both go by one reading of
	// the clock. Servers older than 7.0 lack PEXPIRETIME.
	renewScript: newScript(luaPrelude + luaPut + luaClock + `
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
	finishScript: newScript(`
local was = redis.call('GET', KEYS[1])
if was and #was >= 36 and string.sub(was, 1, 18) == '\1u' .. string.sub(ARGV[1], 3, 18)
  and not redis.pcall('SET', KEYS[1], ARGV[1], 'PX', ARGV[2]).err then return 1 end
` + luaPrelude + luaPut + `
if not old or head == '\1u' .. string.sub(ARGV[1], 3, 18) then return put(ARGV[1]) end
return touch(head == string.sub(ARGV[1], 1, 18) and 1 or 0)`),

	// ARGV: the unfinished value, its TTL, the head of the value to replace.
	takeOverScript: newScript(luaPrelude + luaPut + luaClock + `
if head == string.sub(ARGV[1], 1, 18) then return touch(1) end
if head ~= ARGV[3] or passed() < millis(25) then return touch(0) end
return put(ARGV[1])`),

	// ARGV: the head of the value to delete.
	deleteScript: newScript(luaPrelude + `
if head ~= ARGV[1] then return touch(1) end
redis.call('DEL', key)
return 1`),

	getScript: newScript(luaPrelude + `
return touch(old and {old, left} or {})`),

	// Most keys in a listing are done, and their data is not worth fetching.
	getUnfinishedScript: newScript(luaPrelude + `
return touch(string.sub(head, 2, 2) == 'u' and {old, left} or {})`),
}

// newScript returns the two ways to name a script, boxed once to be used
// as arguments.
func newScript(source string) struct{ source, hash any } {
	return struct{ source, hash any }{source, redis.NewScript(source).Hash()}
}

// command returns the command that runs the script on key.
func (s script) command(byHash bool, key string, args ...any) []any {
	cmd := make([]any, 0, 4+len(args))
	if byHash {
		cmd = append(cmd, "evalsha", scripts[s].hash)
	} else {
		cmd = append(cmd, "eval", scripts[s].source)
	}
	return append(append(cmd, "1", key), args...)
}
