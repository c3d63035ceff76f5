package backend

import (
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"regexp"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/idempotency/idempotency/internal/storage/seal"
)

// KeysVariable is the environment variable that holds the keys. No flag does, as others can see arguments.
const KeysVariable = "IDEM_SEAL_KEYS"

const maxKeysFileBytes = 64 << 10

var notKeys = regexp.MustCompile(`#[^\r\n]*|(export +)?` + KeysVariable + ` *=|[,"']`)

// readKeys returns none only if none were asked for: a secret that came out empty must
// not turn sealing off. Its errors quote nothing, not even the path, which may be a key.
func readKeys(path string) (keys [][]byte, err error) {
	source := KeysVariable
	text, isSet := os.LookupEnv(KeysVariable)
	switch {
	case path == "" && !isSet:
		return nil, nil
	case path != "" && text != "":
		return nil, errors.New("give either " + KeysVariable + " or --seal-keys-file, not both")
	case path != "":
		source = "--seal-keys-file"
		text, err = readKeysFile(path)
	}
	if err == nil {
		keys, err = parseKeys(text)
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", source, err)
	}
	return keys, nil
}

func readKeysFile(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(f, maxKeysFileBytes+1))
	if len(text) > maxKeysFileBytes {
		return "", fmt.Errorf("it is larger than %d bytes", maxKeysFileBytes)
	}
	return string(text), err
}

func parseKeys(text string) (keys [][]byte, err error) {
	const want = `want 32 bytes in base64 or hex, as from "openssl rand -base64 32"`
	// Windows saves text with a byte order mark, and PowerShell as UTF-16.
	if text, _, err = transform.String(unicode.BOMOverride(transform.Nop), text); err != nil {
		return nil, err
	}
	for i, word := range strings.Fields(notKeys.ReplaceAllString(text, " ")) {
		key, err := hex.DecodeString(word)
		if err != nil {
			key, err = base64.RawStdEncoding.DecodeString(strings.NewReplacer("-", "+", "_", "/").Replace(strings.TrimRight(word, "=")))
		}
		if err != nil || len(key) != seal.KeyBytes {
			return nil, fmt.Errorf("key %d is not valid: %s", i+1, want)
		}
		keys = append(keys, key)
	}
	if len(keys) == 0 {
		return nil, errors.New("it holds no key: " + want)
	}
	return keys, nil
}
