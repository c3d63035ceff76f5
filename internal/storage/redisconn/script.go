package redisconn

import (
	"crypto/fips140"
	"crypto/sha1"
	"encoding/hex"
)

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
	replaceScript
	deleteScript
	getScript
	getUnfinishedScript
	stateScript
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
local function put(value, ttl)
  if redis.pcall('SET', key, value, 'PX', ttl).err then
    touch()
    redis.call('SET', key, value, 'PX', ttl)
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

// luaCarry writes a value that carries on the old one's age or expiry. The time from
// reading the old expiry to setting the new one would be lost to both, so they go by
// one reading of the clock, now. Servers older than 7.0 lack PEXPIRETIME.
const luaCarry = `
local now
local function readClock()
  local expires, time = redis.pcall('PEXPIRETIME', key), redis.call('TIME')
  now = tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)
  left = type(expires) == 'number' and expires - now or redis.call('PTTL', key)
end
local function withMillis(value, at, n)
  local bytes = ''
  for _ = 1, 6 do
    bytes = string.char(n % 256) .. bytes
    n = math.floor(n / 256)
  end
  return string.sub(value, 1, at - 1) .. bytes .. string.sub(value, at + 6)
end
local function putFromNow(value, ttl)
  put(value, string.format('%.0f', ttl))
  redis.call('PEXPIREAT', key, string.format('%.0f', now + ttl))
  return 1
end
`

var scripts = [...]struct{ source, hash any }{
	// ARGV: the unfinished value, its TTL, and 1 if it must be written even at maxmemory.
	claimScript: newScript(luaPrelude + `
if old then return touch({old, left}) end
if ARGV[3] == '1' then touch() end
redis.call('SET', key, ARGV[1], 'PX', ARGV[2])
return {}`),

	// ARGV: the unfinished value, its TTL.
	renewScript: newScript(luaPrelude + luaPut + luaClock + luaCarry + `
if head ~= string.sub(ARGV[1], 1, 18) then return touch(0) end
readClock()
return putFromNow(withMillis(ARGV[1], 31, millis(31) + passed()), tonumber(ARGV[2]))`),

	// ARGV: the done value, its TTL. Every first run comes here, so the usual case
	// goes before the prelude.
	finishScript: newScript(`
local was = redis.call('GET', KEYS[1])
if was and #was >= 36 and string.sub(was, 1, 18) == '\1u' .. string.sub(ARGV[1], 3, 18)
  and not redis.pcall('SET', KEYS[1], ARGV[1], 'PX', ARGV[2]).err then return 1 end
` + luaPrelude + luaPut + `
if not old or head == '\1u' .. string.sub(ARGV[1], 3, 18) then return put(ARGV[1], ARGV[2]) end
return touch(head == string.sub(ARGV[1], 1, 18) and 1 or 0)`),

	// ARGV: the unfinished value, its TTL, the head of the value to replace.
	takeOverScript: newScript(luaPrelude + luaPut + luaClock + `
if head == string.sub(ARGV[1], 1, 18) then return touch(1) end
if head ~= ARGV[3] or passed() < millis(25) then return touch(0) end
return put(ARGV[1], ARGV[2])`),

	// ARGV: the new value, its TTL, the head and the data of the value to replace.
	replaceScript: newScript(luaPrelude + luaPut + luaClock + luaCarry + `
local function isDone(value) return string.sub(value, 2, 2) == 'd' end
local function withoutTimes(value)
  return isDone(value) and value or string.sub(value, 1, 18) .. string.sub(value, 37)
end
if not old then return touch(0) end
local new, held = ARGV[1], withoutTimes(old)
if held == withoutTimes(new) then return touch(1) end
if held ~= ARGV[3] or not isDone(old) and passed() < millis(25) then return touch(0) end
if isDone(new) and not isDone(old) then return put(new, ARGV[2]) end
readClock()
local ttl = math.max(tonumber(ARGV[2]), left)
if not isDone(new) then new = withMillis(new, 19, ttl) end
if not isDone(old) then new = withMillis(new, 31, millis(31) + passed()) end
return putFromNow(new, ttl)`),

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

	stateScript: newScript(luaState),
}

// newScript returns the two ways to name a script, boxed once to be used
// as arguments.
func newScript(source string) struct{ source, hash any } {
	// Redis names a script by its SHA-1. That protects nothing, so it is allowed
	// where GODEBUG=fips140=only would make it panic.
	var sum [sha1.Size]byte
	fips140.WithoutEnforcement(func() { sum = sha1.Sum([]byte(source)) })
	return struct{ source, hash any }{source, hex.EncodeToString(sum[:])}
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
