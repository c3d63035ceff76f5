package idempotency

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"slices"
	"time"

	"github.com/idempotency/idempotency/internal/identity/intent"
	"github.com/idempotency/idempotency/internal/storage/entryjson"
	"github.com/idempotency/idempotency/internal/storage/jsonl"
)

// FileJournalConfig sets up a [FileJournal]. The zero value is ready for use.
type FileJournalConfig struct {
	// MaxBytes rotates the file before a write that would take it past this size.
	// Zero means never. Only [FileJournal.Prune] deletes rotated files.
	MaxBytes int64

	// ReadOnly opens the journal for searching only. No file is created or
	// changed, and a journal that does not exist is an [fs.ErrNotExist].
	ReadOnly bool

	// Logger is told of damaged lines, and of rotations by size that failed. The
	// default is [slog.Default].
	Logger *slog.Logger
}

// A FileJournal is a [Journal] in a JSON Lines file. Several processes may use
// one file, if it is on a local disk.
type FileJournal struct {
	files *jsonl.Journal
}

// OpenFileJournal opens the journal at path, and creates it with mode 0600 if
// need be. Its directory must exist.
func OpenFileJournal(path string, cfg FileJournalConfig) (*FileJournal, error) {
	switch {
	case path == "":
		return nil, errors.New("idempotency: the journal's path is empty")
	case cfg.MaxBytes < 0:
		return nil, fmt.Errorf("idempotency: FileJournalConfig.MaxBytes is %d: want a size, or zero for no rotation", cfg.MaxBytes)
	}
	files, err := jsonl.Open(path, jsonl.Config(cfg))
	if err != nil {
		return nil, fmt.Errorf("idempotency: %w", err)
	}
	return &FileJournal{files}, nil
}

// Append implements [Journal]. Concurrent calls share one write and one fsync,
// and fail together. After an error the entry may or may not be in the file.
// An entry whose line would exceed 1 MiB is refused.
func (j *FileJournal) Append(ctx context.Context, e Entry) error {
	line, err := encodeJournalLine(e)
	if err == nil {
		err = j.files.Append(ctx, line)
	}
	return j.wrap("append to", err)
}

// Search implements [Journal]. It reads the rotated files and then the current
// one, and yields once each entry that was there when it began, even if files
// are rotated meanwhile. It logs and skips damaged lines. A line of a newer
// format, or a file that cannot be read, is an error.
func (j *FileJournal) Search(ctx context.Context, q Query) iter.Seq2[Entry, error] {
	return func(yield func(Entry, error) bool) {
		err := jsonl.Read(ctx, j.files, journalFormat, newLineFilter(q).rulesOut,
			func(e Entry) bool { return !q.Match(e) || yield(e, nil) })
		if err != nil {
			yield(Entry{}, j.wrap("search", err))
		}
	}
}

// Prune implements [JournalPruner], also while other processes append. It rotates
// the file if that has entries to delete or is over a day old, deletes the rotated
// files that have nothing to keep, and replaces the one that has some with a copy.
// An old entry that was written after a newer one stays as long as that does.
func (j *FileJournal) Prune(ctx context.Context, before time.Time) error {
	return j.wrap("prune", jsonl.Prune(ctx, j.files, journalFormat, before))
}

// Rotate renames the file to its path plus the time, and starts a new one. It
// leaves an empty file as it is.
func (j *FileJournal) Rotate() error { return j.wrap("rotate", j.files.Rotate()) }

// Close waits for the write in progress and closes the file. Call it after
// [Guard.Shutdown]: from then on Append and Rotate fail with [fs.ErrClosed].
func (j *FileJournal) Close() error { return j.wrap("close", j.files.Close()) }

func (j *FileJournal) wrap(verb string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("idempotency: %s the journal %q: %w", verb, j.files.Path(), err)
}

const (
	journalLineMark  = `{"v":`
	journalLineStart = `{"v":1,"time":"`
)

// lineStart returns what comes before the time in a line of ours that has text's version.
func lineStart(text []byte) string {
	if bytes.HasPrefix(text, []byte(journalLineMark+"2")) {
		return `{"v":2,"time":"`
	}
	return journalLineStart
}

// A journalLine is the stored form of an entry.
type journalLine struct {
	Version int `json:"v"`
	Entry
}

var journalFormat = jsonl.Format[Entry]{
	Cut:    cutJournalLine,
	Decode: decodeJournalLine,
	Time:   func(e Entry) time.Time { return e.Time },
}

func encodeJournalLine(e Entry) ([]byte, error) {
	e.Time = e.Time.UTC()
	var buf bytes.Buffer
	enc := json.NewEncoder(&buf)
	enc.SetEscapeHTML(false) // so that grep finds "A&B"
	if err := enc.Encode(journalLine{entryjson.Version(e.Verdict), e}); err != nil {
		return nil, err
	}
	return buf.Bytes(), nil
}

func decodeJournalLine(text []byte) (Entry, error) {
	if e, ok := entryjson.Decode[ID, Verdict, Shadow](text, lineStart(text)); ok {
		return Entry(e), nil
	}
	var line journalLine
	if err := json.Unmarshal(text, &line); err == nil && 1 <= line.Version && line.Version <= entryjson.LatestVersion {
		return line.Entry, nil
	}
	// A later format need not decode as an Entry.
	var head struct {
		Version int `json:"v"`
	}
	if json.Unmarshal(text, &head) == nil && head.Version > entryjson.LatestVersion {
		return Entry{}, fmt.Errorf("its format is version %d, and this program reads up to version %d: upgrade it", head.Version, entryjson.LatestVersion)
	}
	return Entry{}, jsonl.ErrDamaged
}

// cutJournalLine splits off an entry that was written straight after a torn
// line. The mark followed by a digit occurs nowhere inside an entry: quotes in
// strings are escaped, and a field named "v" has a string for its value.
func cutJournalLine(text []byte) (first, rest []byte) {
	for from := 1; from < len(text); {
		i := bytes.Index(text[from:], []byte(journalLineMark))
		if i < 0 {
			break
		}
		start := from + i
		if from = start + len(journalLineMark); from < len(text) && '0' <= text[from] && text[from] <= '9' {
			// A whole line of a later format may nest anything.
			if !bytes.HasPrefix(text, []byte(journalLineStart)) && json.Valid(text) {
				break
			}
			return text[:start], text[start:]
		}
	}
	return text, nil
}

// A lineFilter rules out lines for a query at a fraction of the cost of
// decoding them.
type lineFilter struct {
	Query
	marks  [][]byte // what our own encoder has written, and so never with an escape
	values [][]byte
	sieves []*intent.Sieve
}

func newLineFilter(q Query) *lineFilter {
	f := &lineFilter{Query: q}
	for _, id := range [...]ID{q.ID, q.StepOf, q.KeyHash} {
		if !id.IsZero() {
			f.marks = append(f.marks, []byte(id.String()))
		}
	}
	if q.IDPrefix != "" {
		f.marks = append(f.marks, []byte(q.IDPrefix))
	}
	if q.Front != "" {
		f.values = append(f.values, []byte(`"`+q.Front+`"`))
	}
	for _, value := range q.Like {
		f.sieves = append(f.sieves, intent.NewSieve(value))
	}
	for _, value := range q.Fields {
		f.values = append(f.values, []byte(value+`"`))
	}
	return f
}

// rulesOut reports whether text surely does not match. It leaves alone what is
// not laid out as a whole entry of ours, so that damage is still reported.
func (f *lineFilter) rulesOut(text []byte) bool {
	rest, ok := bytes.CutPrefix(text, []byte(lineStart(text)))
	return ok && (f.lacksValue(rest) || f.lacksLikeness(rest) || f.outOfTime(rest)) &&
		bytes.HasSuffix(rest, []byte("}")) && bytes.Contains(rest, []byte(`verdict":"`))
}

func (f *lineFilter) lacksValue(text []byte) bool {
	for _, mark := range f.marks {
		if !bytes.Contains(text, mark) {
			return true
		}
	}
	for _, value := range f.values {
		if !bytes.Contains(text, value) {
			return bytes.IndexByte(text, '\\') < 0 // an escape could spell it
		}
	}
	return false
}

func (f *lineFilter) lacksLikeness(text []byte) bool {
	if len(f.sieves) == 0 {
		return false
	}
	_, fields, _ := bytes.Cut(text, []byte(`"fields":{`))
	if end := bytes.Index(fields, []byte(`"},"verdict":"`)); end >= 0 && !bytes.Contains(fields[end:], []byte(`"lists":`)) {
		fields = fields[:end]
	}
	return slices.ContainsFunc(f.sieves, func(s *intent.Sieve) bool { return s.RulesOut(fields) })
}

func (f *lineFilter) outOfTime(text []byte) bool {
	if f.Since.IsZero() && f.Until.IsZero() {
		return false
	}
	stamp, _, _ := bytes.Cut(text, []byte(`"`))
	var t time.Time
	return t.UnmarshalText(stamp) == nil && !Query{Since: f.Since, Until: f.Until}.Match(Entry{Time: t})
}
