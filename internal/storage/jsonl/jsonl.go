// Package jsonl keeps a journal in a JSON Lines file that several processes may
// share. It appends durably, rotates the file, and reads it back together with
// the files rotated from it. What a line holds is up to the caller.
package jsonl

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

	"github.com/idempotency/idempotency/internal/storage/batch"
)

// MaxLineBytes is the limit on a line, with its newline.
const MaxLineBytes = 1 << 20

// Config sets up a [Journal].
type Config struct {
	MaxBytes int64        // the size past which the file is rotated; zero means never
	ReadOnly bool         // create and change nothing
	Logger   *slog.Logger // told of damaged lines and failed rotations; [slog.Default] if nil
}

// A Journal is the file at a path, and those rotated from it. It is safe for
// concurrent use.
type Journal struct {
	path   string
	cfg    Config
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

var errReadOnly = errors.New("it was opened with ReadOnly")

// Open opens the journal at path, and creates it with mode 0600 if need be.
func Open(path string, cfg Config) (*Journal, error) {
	j := &Journal{path: path, cfg: cfg, commit: writeAndSync}
	j.queue = batch.New(batch.Config{MaxBatch: 512}, j.flush)
	if err := j.open(); err != nil {
		return nil, fmt.Errorf("open the journal %q: %w", j.path, err)
	}
	return j, nil
}

func (j *Journal) open() error {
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

// Path returns the file's absolute path, with links resolved.
func (j *Journal) Path() string { return j.path }

// Append returns once line, which ends with its newline, is durable. Concurrent
// calls share one write and one fsync, and fail together. The line may stay in
// use after an error.
func (j *Journal) Append(ctx context.Context, line []byte) error {
	if len(line) > MaxLineBytes {
		return fmt.Errorf("the entry takes %d bytes, and the limit is %d", len(line), MaxLineBytes)
	}
	q := &queuedLine{line: line}
	if err := j.queue.Do(ctx, q); err != nil {
		return err
	}
	return q.err
}

// Rotate renames the file to its path plus the time, and starts a new one. It
// leaves an empty file as it is.
func (j *Journal) Rotate() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	size, err := j.current()
	if err == nil && size > 0 {
		if err = j.rotate(); err == nil {
			_, err = j.current()
		}
	}
	return err
}

// Close waits for the write in progress and closes the file. From then on
// Append and Rotate fail with [fs.ErrClosed].
func (j *Journal) Close() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.closed = true
	return j.drop()
}

func (j *Journal) flush(ctx context.Context, lines []*queuedLine) {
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
	for err == nil && j.mayBePruned() {
		err = j.write(ctx, data) // twice is better than not at all
	}
	if err != nil {
		_ = j.drop() // the next batch starts afresh; err says more than this could
	}
	for _, q := range lines {
		q.err = err
	}
}

// write appends data, whose first byte is a newline that is written only to
// end a torn line.
func (j *Journal) write(ctx context.Context, data []byte) error {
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
	// Another process may yet tear a line between this look and the write. A reader
	// copes with that (see [Format]), so no lock is needed that a stopped process
	// could hold.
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
func (j *Journal) current() (int64, error) {
	switch {
	case j.cfg.ReadOnly:
		return 0, errReadOnly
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
func (j *Journal) rotate() error {
	f := j.file
	j.file = nil
	return moveAside(f, j.path)
}

func (j *Journal) drop() error {
	f := j.file
	if f == nil {
		return nil
	}
	j.file = nil
	return f.Close()
}

func (j *Journal) logger() *slog.Logger { return cmp.Or(j.cfg.Logger, slog.Default()) }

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
