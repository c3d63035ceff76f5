package idempotency

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"sync"

	"github.com/idempotency/idempotency/internal/batch"
)

// FileJournalConfig sets up a [FileJournal]. The zero value is ready for use.
type FileJournalConfig struct {
	// MaxBytes rotates the file before a write that would take it past this size.
	// Zero means never. Rotated files are never deleted.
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
	path   string
	cfg    FileJournalConfig
	queue  *batch.Queue[*queuedLine]
	commit func(*os.File, []byte) error // tests make it fail

	mu     sync.Mutex
	file   *os.File // nil after a failure or a rotation, until the next write
	closed bool
}

type queuedLine struct {
	line []byte
	err  error
}

var errJournalReadOnly = errors.New("it was opened with ReadOnly")

// OpenFileJournal opens the journal at path, and creates it with mode 0600 if
// need be. Its directory must exist.
func OpenFileJournal(path string, cfg FileJournalConfig) (*FileJournal, error) {
	switch {
	case path == "":
		return nil, errors.New("idempotency: the journal's path is empty")
	case cfg.MaxBytes < 0:
		return nil, fmt.Errorf("idempotency: FileJournalConfig.MaxBytes is %d: want a size, or zero for no rotation", cfg.MaxBytes)
	}
	j := &FileJournal{path: path, cfg: cfg, commit: writeAndSync}
	j.queue = batch.New(batch.Config{MaxBatch: 512}, j.flush)
	if err := j.open(); err != nil {
		return nil, j.wrap("open", err)
	}
	return j, nil
}

func (j *FileJournal) open() error {
	// The path is used again at each write, whatever the working directory is by then.
	path, err := filepath.Abs(j.path)
	if err != nil {
		return err
	}
	j.path = path
	if !j.cfg.ReadOnly {
		if _, err := j.current(); err != nil {
			return err
		}
	}
	// Rotation must rename the file, not a link to it.
	if target, err := filepath.EvalSymlinks(path); err == nil {
		j.path = target
	}
	if !j.cfg.ReadOnly {
		return nil
	}
	f, err := openRegular(j.path, os.O_RDONLY)
	if err == nil {
		return f.Close()
	}
	if rotated, _ := listRotated(j.path); errors.Is(err, fs.ErrNotExist) && len(rotated) > 0 {
		return nil
	}
	return err
}

// Append implements [Journal]. Concurrent calls share one write and one fsync,
// and fail together. After an error the entry may or may not be in the file.
// An entry whose line would exceed 1 MiB is refused.
func (j *FileJournal) Append(ctx context.Context, e Entry) error {
	line, err := encodeJournalLine(e)
	if err != nil {
		return j.wrap("append to", err)
	}
	q := &queuedLine{line: line}
	if err := j.queue.Do(ctx, q); err != nil {
		return j.wrap("append to", err)
	}
	return j.wrap("append to", q.err)
}

// Rotate renames the file to its path plus the time, and starts a new one. It
// leaves an empty file as it is.
func (j *FileJournal) Rotate() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	size, err := j.current()
	if err == nil && size > 0 {
		if err = j.rotate(); err == nil {
			_, err = j.current()
		}
	}
	return j.wrap("rotate", err)
}

// Close waits for the write in progress and closes the file. Call it after
// [Guard.Shutdown]: from then on Append and Rotate fail with [fs.ErrClosed].
func (j *FileJournal) Close() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.closed = true
	return j.wrap("close", j.drop())
}

func (j *FileJournal) flush(ctx context.Context, lines []*queuedLine) {
	size := 1
	for _, q := range lines {
		size += len(q.line)
	}
	data := append(make([]byte, 0, size), '\n')
	for _, q := range lines {
		data = append(data, q.line...)
	}

	j.mu.Lock()
	defer j.mu.Unlock()
	err := j.write(ctx, data)
	if err != nil {
		_ = j.drop() // the next batch starts afresh; err says more than this could
	}
	for _, q := range lines {
		q.err = err
	}
}

// write appends data, whose first byte is a newline that is written only to
// end a torn line.
func (j *FileJournal) write(ctx context.Context, data []byte) error {
	size, err := j.current()
	if err != nil {
		return err
	}
	if j.cfg.MaxBytes > 0 && size > 0 && size+int64(len(data)-1) > j.cfg.MaxBytes {
		// A file that grows too large is better than requests that are refused.
		if err := j.rotate(); err != nil && !errors.Is(err, errRotating) {
			j.logger().LogAttrs(ctx, slog.LevelError, "idempotency: the journal could not be rotated",
				slog.String("file", j.path), slog.Any("error", err))
		}
		if size, err = j.current(); err != nil {
			return err
		}
	}
	// Another process may yet tear a line between this look and the write. Search
	// copes with that, so no lock is needed that a stopped process could hold.
	last := []byte{'\n'}
	if size > 0 {
		if _, err := j.file.ReadAt(last, size-1); err != nil && !errors.Is(err, io.EOF) {
			return err
		}
	}
	if last[0] == '\n' {
		data = data[1:]
	}
	return j.commit(j.file, data)
}

func writeAndSync(f *os.File, data []byte) error {
	if _, err := f.Write(data); err != nil {
		return err
	}
	return f.Sync()
}

// current makes j.file the file that is now at the path, and returns its size.
func (j *FileJournal) current() (int64, error) {
	switch {
	case j.cfg.ReadOnly:
		return 0, errJournalReadOnly
	case j.closed:
		return 0, fs.ErrClosed
	}
	if j.file == nil || !isAt(j.file, j.path) {
		_ = j.drop() // all that was acknowledged is synced
		f, err := openRegular(j.path, os.O_RDWR|os.O_APPEND|os.O_CREATE)
		if err != nil {
			return 0, err
		}
		// Also when the file was there: whoever made it may not have synced its name.
		if err := syncDir(filepath.Dir(j.path)); err != nil {
			return 0, errors.Join(err, f.Close())
		}
		j.file = f
	}
	info, err := j.file.Stat()
	if err != nil {
		return 0, err
	}
	return info.Size(), nil
}

// rotate moves j.file aside. The next call of current syncs the directory.
func (j *FileJournal) rotate() error {
	f := j.file
	j.file = nil
	return moveAside(f, j.path)
}

func (j *FileJournal) drop() error {
	f := j.file
	if f == nil {
		return nil
	}
	j.file = nil
	return f.Close()
}

func (j *FileJournal) wrap(verb string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("idempotency: %s the journal %q: %w", verb, j.path, err)
}

func (j *FileJournal) logger() *slog.Logger { return cmp.Or(j.cfg.Logger, slog.Default()) }

// openRegular looks before it opens, as opening a pipe can block for good.
func openRegular(path string, flag int) (*os.File, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%q is not a regular file", path)
	}
	return os.OpenFile(path, flag, 0o600)
}

// isAt reports whether path still names f.
func isAt(f *os.File, path string) bool {
	opened, err := f.Stat()
	if err != nil {
		return false
	}
	named, err := os.Stat(path)
	return err == nil && os.SameFile(opened, named)
}
