package jsonl

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
)

// A naming is a way to name rotated files. Names tell the order of files only
// within one naming.
type naming int

const (
	namedByNumber naming = iota // logrotate's path.1, which the next rotation renames
	namedByDate                 // logrotate's path-20260131
	namedByUs                   // path.20260131T235959.000000000Z
	namings
)

const rotatedLayout = ".20060102T150405.000000000Z"

// rotatedSuffix has a group for each naming, in their order, and one for compression.
var rotatedSuffix = regexp.MustCompile(
	`^(?:(\.\d{1,5})|([-._]\d{4}[-._]?\d\d[-._T\d]*)|(\.\d{8}T\d{6}\.\d{9}Z))(\.(?:gz|bz2|xz|zst|lz4|lzma|zip|Z))?$`)

var (
	errRotating = errors.New("another process is rotating it")
	errShifted  = errors.New("its files keep being renamed")
)

// A journalFile is one of the files that make up a journal.
type journalFile struct {
	stem   string // the path, less ext
	ext    string // of its compression, if any
	naming naming
	file   *os.File  // nil until opened
	began  time.Time // of its first entry; zero until someone needs it
}

func (f *journalFile) path() string { return f.stem + f.ext }

// listRotated returns path's rotated files by naming, and then oldest first.
func listRotated(path string) ([]*journalFile, error) {
	entries, err := os.ReadDir(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	var files []*journalFile
	for _, entry := range entries {
		suffix, ok := strings.CutPrefix(entry.Name(), filepath.Base(path))
		if !ok || entry.IsDir() {
			continue
		}
		if m := rotatedSuffix.FindStringSubmatch(suffix); m != nil {
			n := slices.IndexFunc(m[1:], func(group string) bool { return group != "" })
			files = append(files, &journalFile{stem: path + m[1+n], ext: m[1+namings], naming: naming(n)})
		}
	}
	slices.SortFunc(files, func(a, b *journalFile) int {
		age := cmp.Compare(a.stem, b.stem)
		if a.naming == namedByNumber {
			age = -cmp.Or(cmp.Compare(len(a.stem), len(b.stem)), age)
		}
		return cmp.Or(cmp.Compare(a.naming, b.naming), age, cmp.Compare(b.ext, a.ext))
	})
	return files, nil
}

// nextRotatedName sorts after every earlier one, even if the clock went back.
func nextRotatedName(path string) (string, error) {
	files, err := listRotated(path)
	if err != nil {
		return "", err
	}
	now := time.Now().UTC()
	for _, f := range slices.Backward(files) {
		if last, err := time.Parse(rotatedLayout, f.stem[len(path):]); err == nil {
			if !now.After(last) {
				now = last.Add(time.Nanosecond)
			}
			break
		}
	}
	return path + now.Format(rotatedLayout), nil
}

// open opens f if it is not open, under its new name if it has been compressed.
func (f *journalFile) open() (err error) {
	if f.file != nil {
		return nil
	}
	f.file, err = openRegular(f.path(), os.O_RDONLY)
	if errors.Is(err, fs.ErrNotExist) && f.ext == "" {
		if file, gzErr := openRegular(f.stem+".gz", os.O_RDONLY); gzErr == nil {
			f.file, f.ext, err = file, ".gz", nil
		}
	}
	return err
}

func (f *journalFile) close() {
	if f.file != nil {
		_ = f.file.Close() // it was only read
		f.file = nil
	}
}

// content returns a reader of f's lines from the start, and the offset at which
// to stop: a search must end, however fast the file grows.
func (f *journalFile) content() (io.Reader, int64, error) {
	const endless = 1<<63 - 1
	if err := f.open(); err != nil {
		return nil, 0, err
	}
	r := io.NewSectionReader(f.file, 0, endless)
	switch f.ext {
	case "":
		info, err := f.file.Stat()
		if err != nil {
			return nil, 0, err
		}
		return r, info.Size(), nil
	case ".gz":
		z, err := gzip.NewReader(r)
		if err != nil {
			return nil, 0, fmt.Errorf("it is not a gzip file: %w", err)
		}
		return z, endless, nil
	}
	return nil, 0, errors.New("only gzip can be read: decompress it")
}

// copies reports whether f is plain being compressed. The names do not settle
// it, as f could be a leftover from when logrotate had other settings.
func (f *journalFile) copies(plain *journalFile) bool {
	head := func(f *journalFile) []byte {
		r, _, err := f.content()
		if err != nil {
			return nil
		}
		b, _ := io.ReadAll(io.LimitReader(r, 4096)) // an unfinished copy ends early
		return b
	}
	return f.stem == plain.stem && plain.ext == "" && bytes.HasPrefix(head(plain), head(f))
}

// A journalView is a journal's files at one moment. Those that a rotation would
// rename are held open; the others, which may be many, are opened in turn.
type journalView struct {
	rotated []*journalFile
	live    journalFile // not open if the path names no file
}

// take fills v, or returns errShifted if a rotation got in the way.
func (v *journalView) take(path string) (err error) {
	v.live.stem = path
	if v.live.file, err = openRegular(path, os.O_RDONLY); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if v.rotated, err = listRotated(path); err != nil {
		return err
	}
	numbered, named := splitNumbered(v.rotated)
	for _, f := range numbered {
		if err := f.open(); errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("%w: %w", errShifted, err)
		} else if err != nil {
			return err
		}
	}

	// A listing can miss a file that is renamed meanwhile, so it takes two.
	again, err := listRotated(path)
	moved := v.live.file != nil && !isAt(v.live.file, path)
	if moved {
		again, err = listRotated(path)
	}
	if err != nil {
		return err
	}
	numberedNow, namedNow := splitNumbered(again)
	if !slices.EqualFunc(numbered, numberedNow, func(a, b *journalFile) bool { return isAt(a.file, b.path()) }) ||
		!hasStems(namedNow, named) {
		return errShifted
	}
	if moved {
		// The live file is read last, so leave out its new name and what came after.
		i := slices.IndexFunc(namedNow, func(f *journalFile) bool { return isAt(v.live.file, f.path()) })
		if i < 0 {
			return errShifted
		}
		end := i
		for end < len(namedNow) && namedNow[end].naming == namedNow[i].naming {
			end++
		}
		stem := namedNow[i].stem
		namedNow = slices.DeleteFunc(slices.Delete(namedNow, i, end), func(f *journalFile) bool { return f.stem == stem })
	}
	v.rotated = slices.Concat(numbered, namedNow)
	for i := len(v.rotated) - 2; i >= 0; i-- {
		if f := v.rotated[i]; f.copies(v.rotated[i+1]) {
			f.close()
			v.rotated = slices.Delete(v.rotated, i, i+1)
		}
	}
	return nil
}

func (v *journalView) close() {
	v.live.close()
	for _, f := range v.rotated {
		f.close()
	}
}

func splitNumbered(files []*journalFile) (numbered, named []*journalFile) {
	i := 0
	for i < len(files) && files[i].naming == namedByNumber {
		i++
	}
	return files[:i], files[i:]
}

func hasStems(files, wanted []*journalFile) bool {
	stems := make(map[string]bool, len(files))
	for _, f := range files {
		stems[f.stem] = true
	}
	return !slices.ContainsFunc(wanted, func(f *journalFile) bool { return !stems[f.stem] })
}
