package jsonl

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"time"
)

// maxLoggedLines is how many of a file's damaged lines are logged by number.
const maxLoggedLines = 10

// ErrDamaged is the answer of a [Format]'s Decode to text that is to be logged
// and skipped.
var ErrDamaged = errors.New("the line is damaged")

// A Format says how to read entries of type E.
type Format[E any] struct {
	// Cut splits off the first entry of a line. There is a rest only if one
	// process appended straight after a line that another had torn.
	Cut func(line []byte) (first, rest []byte)

	// Decode reads an entry. Any error but [ErrDamaged] ends the reading.
	Decode func(text []byte) (E, error)

	// Time returns when an entry was written, which orders the files whose names do not.
	Time func(E) time.Time
}

// Read passes to yield, until that returns false, each entry that was there when
// it began: those of the rotated files and then the current one's, each once,
// even if files are rotated meanwhile. Text for which skip reports true is not
// decoded.
func Read[E any](ctx context.Context, j *Journal, format Format[E], skip func(text []byte) bool, yield func(E) bool) error {
	if err := newReader(j, format).run(ctx, j.path, skip, yield); !errors.Is(err, errStopped) {
		return err
	}
	return nil
}

var errStopped = errors.New("the caller wants no more entries")

type reader[E any] struct {
	format Format[E]
	lines  *bufio.Reader
	log    *slog.Logger
}

func newReader[E any](j *Journal, format Format[E]) *reader[E] {
	// The buffer holds a torn line and the whole one that may be joined to it.
	return &reader[E]{format: format, lines: bufio.NewReaderSize(nil, 2*MaxLineBytes), log: j.logger()}
}

func (s *reader[E]) run(ctx context.Context, path string, skip func([]byte) bool, yield func(E) bool) error {
	view, err := viewJournal(ctx, path)
	if err != nil {
		return err
	}
	defer view.close()

	queues := make([][]*journalFile, namings)
	for _, f := range view.rotated {
		queues[f.naming] = append(queues[f.naming], f)
	}
	for range view.rotated {
		queues = slices.DeleteFunc(queues, func(q []*journalFile) bool { return len(q) == 0 })
		// Where namings are mixed, the files' first entries tell which is older.
		next := 0
		for i := 1; i < len(queues); i++ {
			if s.began(ctx, queues[i][0]).Before(s.began(ctx, queues[next][0])) {
				next = i
			}
		}
		if err := s.read(ctx, queues[next][0], skip, yield); err != nil {
			return err
		}
		queues[next] = queues[next][1:]
	}
	if view.live.file == nil {
		return nil
	}
	return s.read(ctx, &view.live, skip, yield)
}

// viewJournal tries for about five seconds to catch the files between rotations.
func viewJournal(ctx context.Context, path string) (*journalView, error) {
	for pause := time.Duration(0); ctx.Err() == nil; pause += time.Millisecond {
		view := new(journalView)
		err := view.take(path)
		if err == nil {
			return view, nil
		}
		view.close()
		if !errors.Is(err, errShifted) || pause == 100*time.Millisecond {
			return nil, err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
	return nil, ctx.Err()
}

// began returns the time of f's first entry, or zero if it has none.
func (s *reader[E]) began(ctx context.Context, f *journalFile) time.Time {
	if f.began.IsZero() {
		// What is wrong with the file is reported when its turn comes.
		_ = s.scan(ctx, f, func([]byte) bool { return false }, func(int) {}, func(e E) bool {
			f.began = s.format.Time(e)
			return false
		})
	}
	return f.began
}

func (s *reader[E]) read(ctx context.Context, f *journalFile, skip func([]byte) bool, yield func(E) bool) error {
	defer f.close()
	skipped := 0
	err := s.scan(ctx, f, skip, func(line int) {
		if skipped++; skipped <= maxLoggedLines {
			s.log.LogAttrs(ctx, slog.LevelWarn, "idempotency: skipped a damaged line of the journal",
				slog.String("file", f.path()), slog.Int("line", line))
		}
	}, yield)
	if skipped > maxLoggedLines {
		s.log.LogAttrs(ctx, slog.LevelWarn, "idempotency: skipped more damaged lines of the journal",
			slog.String("file", f.path()), slog.Int("count", skipped-maxLoggedLines))
	}
	if err != nil {
		return fmt.Errorf("%q: %w", f.path(), err)
	}
	return nil
}

func (s *reader[E]) scan(ctx context.Context, f *journalFile, skip func([]byte) bool, damaged func(line int), yield func(E) bool) error {
	r, left, err := f.content()
	if err != nil {
		return err
	}
	s.lines.Reset(r)
	for number := 1; left > 0; number++ {
		text, size, err := s.nextLine(ctx)
		switch {
		case err != nil:
			return err
		case size == 0:
			return nil
		case size > int64(len(text)):
			damaged(number)
		}
		left -= size
		if number == 1 {
			text = bytes.TrimPrefix(text, []byte("\uFEFF"))
		}
		for rest := bytes.TrimSpace(text); len(rest) > 0; {
			if text, rest = s.format.Cut(rest); skip(text) {
				continue
			}
			switch e, err := s.format.Decode(text); {
			case errors.Is(err, ErrDamaged):
				damaged(number)
			case err != nil:
				return fmt.Errorf("line %d: %w", number, err)
			case !yield(e):
				return errStopped
			}
		}
	}
	return nil
}

// nextLine returns a line and its size, which is zero at the end of the file.
// Of a line that is too long for the buffer it returns only the size.
func (s *reader[E]) nextLine(ctx context.Context) (text []byte, size int64, err error) {
	for ctx.Err() == nil {
		text, err = s.lines.ReadSlice('\n')
		if size += int64(len(text)); size > int64(len(text)) {
			text = nil
		}
		if err == nil || errors.Is(err, io.EOF) {
			return text, size, nil
		} else if !errors.Is(err, bufio.ErrBufferFull) {
			return nil, 0, err
		}
	}
	return nil, 0, ctx.Err()
}
