package jsonl

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

const (
	// pruningMark follows the journal's name in that of a copy in the making.
	pruningMark = ".pruning-"

	// fileSpan is how much time a pruned journal keeps in one file, and so how much
	// a pruning has to copy.
	fileSpan = 24 * time.Hour
)

// Prune deletes what precedes, in each file, the first entry that is not earlier
// than before. It goes oldest first, so a failure leaves no gap. It never changes
// the file that is being written, but rotates it.
func Prune[E any](ctx context.Context, j *Journal, format Format[E], before time.Time) error {
	j.mu.Lock()
	_, err := j.current()
	j.mu.Unlock()
	if err != nil {
		return err
	}
	files, err := listRotated(j.path)
	if err != nil {
		return err
	}
	if numbered, _ := splitNumbered(files); len(numbered) > 0 {
		return fmt.Errorf("%q may be renamed at any time: let logrotate delete such files, or give it dateext", numbered[0].path())
	}
	removeStaleCopies(j.path)

	s := newReader(j, format)
	began := func(f *journalFile) time.Time {
		defer f.close()
		return s.began(ctx, f)
	}
	if t := began(&journalFile{stem: j.path}); !t.IsZero() && (t.Before(before) || time.Since(t) > fileSpan) {
		if err := j.Rotate(); err != nil && !errors.Is(err, errRotating) {
			return err
		}
		if files, err = listRotated(j.path); err != nil {
			return err
		}
	}
	// A file with no readable entry has the zero time, and is looked at for the reason.
	files = slices.DeleteFunc(files, func(f *journalFile) bool { return !began(f).Before(before) })
	slices.SortStableFunc(files, func(a, b *journalFile) int { return a.began.Compare(b.began) })
	for _, f := range files {
		// Another process may be pruning too.
		if err := s.prune(ctx, j.path, f, before); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("%q: %w", f.path(), err)
		}
	}
	return ctx.Err()
}

// prune replaces f with a copy of what is to be kept. The copy is created before f
// is read, which is what [Journal.mayBePruned] relies on.
func (s *reader[E]) prune(ctx context.Context, path string, f *journalFile, before time.Time) error {
	kept, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+pruningMark)
	if err != nil {
		return err
	}
	defer os.Remove(kept.Name())
	defer kept.Close()
	defer f.close()

	r, _, err := f.content()
	if err != nil {
		return err
	}
	s.lines.Reset(r)
	first, passed, err := s.seek(ctx, before)
	if err != nil || passed == 0 {
		return err
	}
	if first != nil {
		if err := writeCopy(kept, io.MultiReader(bytes.NewReader(first), s.lines), f.ext != ""); err != nil {
			return err
		}
	}
	f.close() // Windows replaces no file that is open
	if err := kept.Close(); err != nil {
		return err
	}
	if first == nil {
		err = os.Remove(f.path())
	} else {
		err = os.Rename(kept.Name(), f.path())
	}
	return errors.Join(err, syncDir(filepath.Dir(path)))
}

// seek returns the first line with an entry that is not earlier than before, if
// there is one, and how many entries it passed.
func (s *reader[E]) seek(ctx context.Context, before time.Time) (line []byte, passed int, err error) {
	for {
		line, size, err := s.nextLine(ctx)
		if err != nil || size == 0 {
			return nil, passed, err
		}
		for rest := bytes.TrimSpace(bytes.TrimPrefix(line, []byte("\uFEFF"))); len(rest) > 0; {
			var text []byte
			text, rest = s.format.Cut(rest)
			switch e, err := s.format.Decode(text); {
			case errors.Is(err, ErrDamaged):
			case err != nil:
				return nil, passed, err
			case s.format.Time(e).Before(before):
				passed++
			default:
				return bytes.Clone(line), passed, nil
			}
		}
	}
}

func writeCopy(f *os.File, r io.Reader, compress bool) (err error) {
	w := bufio.NewWriter(f)
	if compress {
		z := gzip.NewWriter(w)
		_, err = io.Copy(z, r)
		err = errors.Join(err, z.Close())
	} else {
		_, err = io.Copy(w, r)
	}
	return errors.Join(err, w.Flush(), f.Sync())
}

// mayBePruned reports whether what was just written to j.file may have been missed
// by a pruning, because another process rotated the file in the meantime. A pruning
// that has not made its copy yet will see it; one that is over has unlinked the file.
func (j *Journal) mayBePruned() bool {
	if isAt(j.file, j.path) {
		return false
	}
	if copies, err := listCopies(j.path); err != nil || len(copies) > 0 {
		return true
	}
	files, _ := listRotated(j.path)
	return !slices.ContainsFunc(files, func(f *journalFile) bool { return isAt(j.file, f.path()) })
}

func listCopies(path string) ([]fs.DirEntry, error) {
	entries, err := os.ReadDir(filepath.Dir(path))
	return slices.DeleteFunc(entries, func(e fs.DirEntry) bool {
		return !strings.HasPrefix(e.Name(), filepath.Base(path)+pruningMark)
	}), err
}

// removeStaleCopies removes what a crash has left. The next pruning tries again.
func removeStaleCopies(path string) {
	copies, _ := listCopies(path)
	for _, c := range copies {
		if info, err := c.Info(); err == nil && time.Since(info.ModTime()) > fileSpan {
			_ = os.Remove(filepath.Join(filepath.Dir(path), c.Name()))
		}
	}
}
