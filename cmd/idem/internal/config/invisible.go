package config

import (
	"bytes"
	"fmt"
	"regexp"
	"slices"
)

// invisible matches what looks like a space or like nothing, and is neither to YAML.
var invisible = regexp.MustCompile(`[\t\x{a0}\x{1680}\x{2000}-\x{200d}\x{202f}\x{205f}\x{2060}\x{3000}\x{feff}]`)

// nameInvisible reports each line of a refused file on which such a character does
// harm, in place of the mistakes that follow from it. One in a comment does none, so
// a line is named only if leaving it alone unmended changes the file's mistakes.
func (d *decoder) nameInvisible(data []byte) {
	lines := bytes.SplitAfter(bytes.TrimPrefix(data, []byte("\ufeff")), []byte("\n"))
	mended := make([][]byte, len(lines))
	var suspects []int
	for i, line := range lines {
		if mended[i] = invisible.ReplaceAllFunc(line, plainSpace); !bytes.Equal(mended[i], line) {
			suspects = append(suspects, i)
		}
	}
	if len(suspects) == 0 {
		return
	}
	mistakes := func() MistakesError {
		_, trial := parse(d.file, bytes.Join(mended, nil))
		return trial.mistakes
	}
	var named MistakesError
	without := mistakes()
	for _, i := range suspects[:min(len(suspects), maxInvisibleLines)] {
		clean := mended[i]
		mended[i] = lines[i]
		if !slices.Equal(mistakes(), without) {
			at := invisible.FindIndex(lines[i])
			named = append(named, Mistake{d.file, i + 1, fmt.Sprintf("not valid YAML: column %d has %s; use plain spaces",
				len(bytes.Runes(lines[i][:at[0]]))+1, characterName(bytes.Runes(lines[i][at[0]:at[1]])[0]))})
		}
		mended[i] = clean
	}
	if named != nil {
		d.mistakes = append(named, slices.DeleteFunc(d.mistakes, func(m Mistake) bool { return !slices.Contains(without, m) })...)
	}
}

// maxInvisibleLines bounds how often the file is parsed again.
const maxInvisibleLines = 32

func plainSpace(character []byte) []byte {
	switch string(character) {
	case "\t":
		return []byte("  ")
	case "\u200b", "\u200c", "\u200d", "\u2060", "\ufeff":
		return nil
	}
	return []byte(" ")
}

func characterName(c rune) string {
	switch c {
	case '\t':
		return "a tab"
	case '\u00a0', '\u2007', '\u202f':
		return fmt.Sprintf("a no-break space (%U)", c)
	}
	return fmt.Sprintf("an unusual or invisible space (%U)", c)
}
