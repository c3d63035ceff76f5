package envelope

import (
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/idempotency/idempotency/internal/jsontree"
)

var (
	linkRelation = regexp.MustCompile(`(?i)\brel\s*=\s*("[^"]*"|[^;,]*)`)
	contentRange = regexp.MustCompile(`^(?:\w+[ =])?(?:\d+--?\d+|\*)/(\d+)$`)
)

func (e *Extent) readHeader(header http.Header) {
	for _, name := range slices.Sorted(maps.Keys(header)) {
		w, s := wordsOf(name), sign{name: name}
		for _, text := range header[name] {
			switch text = strings.TrimSpace(text); {
			case w.is("link"):
				for _, m := range linkRelation.FindAllStringSubmatch(text, -1) {
					e.noteRelation(s, m[1])
				}
			case name == "Content-Range":
				if m := contentRange.FindStringSubmatch(text); m != nil {
					e.noteText(words{"total"}, m[1], s)
				} else if text != "*/*" { // which is an empty range
					e.page.paged = s
				}
			case w.has("pagination", "paging") && strings.HasPrefix(text, "{"):
				e.readHeaderJSON(s, text)
			case w.arePlain(), w.has("next", "more", "total", "page", "pages", "cursor", "continuation", "locator", "truncated"):
				e.noteText(w, text, s)
			}
		}
	}
}

func (e *Extent) readHeaderJSON(s sign, text string) {
	if v, err := jsontree.Parse([]byte(text)); err == nil {
		e.Read(s.name, v, 0)
	} else {
		e.page.paged = s
	}
}
