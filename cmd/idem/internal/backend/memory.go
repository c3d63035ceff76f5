package backend

import (
	"errors"
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"github.com/idempotency/idempotency"
)

var byteSize = regexp.MustCompile(`^(\d{1,13}) ?(B|KiB|MiB|GiB)?$`)

func isMemory(spec string) bool { return spec == "memory" || strings.HasPrefix(spec, "memory?") }

func openMemory(spec string) (idempotency.Store, error) {
	_, rawQuery, _ := strings.Cut(spec, "?")
	query, err := url.ParseQuery(rawQuery)
	if err != nil {
		return nil, err
	}
	var cfg idempotency.MemoryConfig
	if query.Has("max_bytes") {
		if cfg.MaxBytes = parseSize(take(query, "max_bytes")); cfg.MaxBytes < 16<<10 {
			return nil, errors.New("the parameter max_bytes must be a size from 16KiB to 1024GiB, such as 256MiB")
		}
	}
	if len(query) > 0 {
		return nil, errors.New("the only parameter is max_bytes")
	}
	return idempotency.NewMemoryStore(cfg), nil
}

// parseSize returns zero unless text is a size of up to 1 TiB.
func parseSize(text string) int64 {
	m := byteSize.FindStringSubmatch(text)
	if m == nil {
		return 0
	}
	count, _ := strconv.ParseInt(m[1], 10, 64) // thirteen digits fit
	shift := map[string]int{"KiB": 10, "MiB": 20, "GiB": 30}[m[2]]
	if count > 1<<40>>shift {
		return 0
	}
	return count << shift
}
