package idempotency

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"log/slog"
	"slices"
	"time"
)

// maxLoggedLines is how many of a file's damaged lines a search logs by number.
const maxLoggedLines = 10

// Search implements [Journal]. It reads the rotated files and then the current
// one, and yields once each entry that was there when it began, even if files
// are rotated meanwhile. It logs and skips damaged lines. A line of a newer
// format, or a file that cannot be read, is an error.
func (j *FileJournal) Search(ctx context.Context, q Query) iter.Seq2[Entry, error] {
	return func(yield func(Entry, error) bool) {
		// The buffer holds a torn line and the whole one that may be joined to it.
		s := &fileSearch{lines: bufio.NewReaderSize(nil, 2*maxJournalLineBytes), log: j.logger()}
		err := s.run(ctx, j.path, newLineFilter(q), func(e Entry) bool { return yield(e, nil) })
		if err != nil && !errors.Is(err, errSearchStopped) {
			yield(Entry{}, j.wrap("search", err))
		}
	}
}

var errSearchStopped = errors.New("the caller wants no more entries")

type fileSearch struct {
	lines *bufio.Reader
	log   *slog.Logger
}

func (s *fileSearch) run(ctx context.Context, path string, filter *lineFilter, yield func(Entry) bool) error {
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
		if err := s.read(ctx, queues[next][0], filter, yield); err != nil {
			return err
		}
		queues[next] = queues[next][1:]
	}
	if view.live.file == nil {
		return nil
	}
	return s.read(ctx, &view.live, filter, yield)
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
func (s *fileSearch) began(ctx context.Context, f *journalFile) time.Time {
	if f.began.IsZero() {
		// What is wrong with the file is reported when its turn comes.
		_ = s.scan(ctx, f, &lineFilter{}, func(int) {}, func(e Entry) bool {
			f.began = e.Time
			return false
		})
	}
	return f.began
}

func (s *fileSearch) read(ctx context.Context, f *journalFile, filter *lineFilter, yield func(Entry) bool) error {
	defer f.close()
	skipped := 0
	err := s.scan(ctx, f, filter, func(line int) {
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

func (s *fileSearch) scan(ctx context.Context, f *journalFile, filter *lineFilter, damaged func(line int), yield func(Entry) bool) error {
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
			if text, rest = cutJournalLine(rest); filter.rulesOut(text) {
				continue
			}
			switch e, err := decodeJournalLine(text); {
			case errors.Is(err, errDamagedLine):
				damaged(number)
			case err != nil:
				return fmt.Errorf("line %d: %w", number, err)
			case filter.Match(e) && !yield(e):
				return errSearchStopped
			}
		}
	}
	return nil
}

// nextLine returns a line and its size, which is zero at the end of the file.
// Of a line that is too long for the buffer it returns only the size.
func (s *fileSearch) nextLine(ctx context.Context) (text []byte, size int64, err error) {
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
