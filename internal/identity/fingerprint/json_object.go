package fingerprint

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"slices"
	"unicode"
	"unicode/utf8"
)

const (
	// An object whose canonical form is longer than maxInline is replaced by its
	// hash, or every object around it would copy it again.
	maxInline = 1024
	// Up to this many members, insertion sort is the fastest.
	maxInsertion = 24
)

// A member is a name and its value in the scanner's output.
type member struct {
	rank       uint64 // settles most comparisons without a look at the name
	start, end uint32
}

// growMembers makes room, once, for all the members of a large document. It
// reports false if there are so many that the document cannot have a canonical form.
func (s *scratch) growMembers(doc []byte) bool {
	if len(s.members) < maxPooledItems {
		return true // append will do
	}
	// A member takes 7 bytes, unless it has one of the 129 names shorter than 2.
	most := mostOpenMembers(doc)
	if most > len(doc)/7+130*maxDepth {
		return false
	}
	s.members = append(make([]member, 0, max(most, len(s.members)+1)), s.members...)
	return true
}

// mostOpenMembers returns how many members the objects around any one place in a
// valid document have up to there.
func mostOpenMembers(doc []byte) (most int) {
	var outer []int
	for i, open := 0, 0; i < len(doc) && len(outer) <= maxDepth; i++ {
		switch doc[i] {
		case '"':
			for i++; i < len(doc) && doc[i] != '"'; i++ {
				if doc[i] == '\\' {
					i++
				}
			}
		case ':':
			open++
			most = max(most, open)
		case '{':
			outer = append(outer, open)
		case '}':
			if len(outer) > 0 {
				open, outer = outer[len(outer)-1], outer[:len(outer)-1]
			}
		}
	}
	return most
}

// closeObject puts the object at the end of out, whose members are
// s.members[first:], in its final form. It reports false if a name is repeated.
func (s *scratch) closeObject(out []byte, first int) ([]byte, bool) {
	members := s.members[first:]
	s.members = s.members[:first]
	start := members[0].start

	moved, alike := sortMembers(out, members)
	if len(out)-int(start) > maxPooledBytes {
		// It is hashed where it lies, to spare a copy.
		h := sha256.New()
		h.Write(out[start-1 : start])
		for _, m := range members {
			h.Write(out[m.start:m.end])
		}
		h.Write([]byte("}"))
		if alike && repeatsName(out, members) {
			return out, false
		}
		return h.Sum(append(out[:start-1], '#')), true
	}
	if moved {
		spare := s.spare[:0]
		for _, m := range members {
			spare = append(spare, out[m.start:m.end]...)
		}
		s.spare = spare
	}
	if alike && repeatsName(out, members) {
		return out, false
	}
	if moved {
		copy(out[start:], s.spare)
	}
	out = append(out, '}')
	if object := out[start-1:]; len(object) > maxInline {
		digest := sha256.Sum256(object)
		out = append(append(out[:start-1], '#'), digest[:]...)
	}
	return out, true
}

// sortMembers sorts by folded name. Names that are alike once folded keep their
// order: encoding/json gives them all to one field, where the last one wins.
func sortMembers(out []byte, members []member) (moved, alike bool) {
	if len(members) > maxInsertion {
		// Any sort has to compare the members that end up side by side.
		slices.SortFunc(members, func(a, b member) int {
			if a.rank != b.rank {
				return cmp.Compare(a.rank, b.rank)
			}
			if order := compareFolded(out[a.start+1:], out[b.start+1:]); order != 0 {
				return order
			}
			alike = true
			return cmp.Compare(a.start, b.start)
		})
		return true, alike
	}
	for i := 1; i < len(members); i++ {
		m, j := members[i], i
		for ; j > 0 && members[j-1].rank >= m.rank; j-- {
			if members[j-1].rank == m.rank {
				if order := compareFolded(out[members[j-1].start+1:], out[m.start+1:]); order <= 0 {
					alike = alike || order == 0
					break
				}
			}
			members[j] = members[j-1]
			moved = true
		}
		members[j] = m
	}
	return moved, alike
}

// repeatsName leaves members in another order.
func repeatsName(out []byte, members []member) bool {
	// It stops at the first difference, so one long name is not read many times.
	compare := func(a, b member) int {
		i, j := a.start, b.start
		for out[i] == out[j] && out[i] != endOfText {
			i, j = i+1, j+1
		}
		return cmp.Compare(out[i], out[j])
	}
	slices.SortFunc(members, compare)
	for i := 1; i < len(members); i++ {
		if compare(members[i-1], members[i]) == 0 {
			return true
		}
	}
	return false
}

// rankOf returns the first eight bytes of the folded name, padded with zeros.
func rankOf(name []byte) uint64 {
	if cap(name) >= 8 {
		w := binary.BigEndian.Uint64(name[:8])
		if len(name) < 8 {
			w &^= ^uint64(0) >> (8 * uint(len(name)))
		}
		if w&highs == 0 {
			lower := (w + (0x80-'a')*ones) &^ (w + (0x7f-'z')*ones) & highs
			return w - lower>>2
		}
	}
	var folded [8 + utf8.UTFMax]byte
	for n := 0; n < 8 && len(name) > 0; {
		r, size := nextFolded(name)
		name = name[size:]
		n += utf8.EncodeRune(folded[n:], r)
	}
	return binary.BigEndian.Uint64(folded[:])
}

// compareFolded compares the names at the start of a and b, up to endOfText.
func compareFolded(a, b []byte) int {
	for {
		for a[0] == b[0] && a[0] < utf8.RuneSelf {
			a, b = a[1:], b[1:]
		}
		x, m := nextFolded(a)
		y, n := nextFolded(b)
		if x != y || m == 0 {
			return cmp.Compare(x, y)
		}
		a, b = a[m:], b[n:]
	}
}

// nextFolded returns the lowest rune that equals the name's first one regardless
// of case, and the size of that first one. At endOfText it returns -1 and 0.
func nextFolded(name []byte) (rune, int) {
	switch c := name[0]; {
	case 'a' <= c && c <= 'z':
		return rune(c - 'a' + 'A'), 1
	case c < utf8.RuneSelf:
		return rune(c), 1
	case c == endOfText:
		return -1, 0
	}
	r, size := utf8.DecodeRune(name)
	lowest := r
	for other := unicode.SimpleFold(r); other != r; other = unicode.SimpleFold(other) {
		lowest = min(lowest, other)
	}
	return lowest, size
}
