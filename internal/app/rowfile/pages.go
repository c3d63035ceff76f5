package rowfile

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/idempotency/idempotency/internal/envelope"
)

// paging is what the objects around the lists say of the export's extent.
type paging struct {
	more    int  // the line at which the last page says outright that others follow
	next    sign // of the last page
	failure sign // of any page

	total, pageCount sign // the largest of each
	records, pages   int  // how many were read
}

// A sign is a member that may mean that effects are left out. Its line is 0 if there is none.
type sign struct {
	name   string
	line   int
	number float64
}

// turn starts a page.
func (p *paging) turn() { p.next, p.pages = sign{}, p.pages+1 }

// noteMember looks at the value that comes next, and leaves it to be read.
func (j *jsonReader) noteMember(name string) {
	among := func(names ...string) bool {
		return slices.ContainsFunc(names, func(n string) bool { return sameName(n, strings.TrimPrefix(name, "@odata.")) })
	}
	if !among(slices.Concat(envelope.Next, envelope.Failure, envelope.Success, envelope.Total, envelope.PageCount)...) {
		return
	}
	v, _, err := j.peekValue() // the read meets any error again
	set := errors.Is(err, errTooLarge) || err == nil && envelope.IsSet(v)
	s, p := sign{name: name, line: j.line}, &j.paging
	s.number, _ = strconv.ParseFloat(v.Text(), 64) // what is no number counts nothing
	if among("hasmore", "hasnextpage") {
		if p.more = 0; v.Raw() == "true" {
			p.more = j.line
		}
	}
	switch {
	case among(envelope.Next...) && set:
		p.next = s
	case among(envelope.Failure...) && set, among(envelope.Success...) && v.Raw() == "false":
		p.failure = s
	case among(envelope.Total...) && s.number > p.total.number:
		p.total = s
	case among(envelope.PageCount...) && s.number > p.pageCount.number:
		p.pageCount = s
	}
}

// partial says why effects may be left out, if they may. None of these signs is
// sure enough to refuse the file: a total may be a sum of money.
func (j *jsonReader) partial() string {
	switch p := j.paging; {
	case p.next.line > 0:
		return fmt.Sprintf("%.40q on line %d points to another page", p.next.name, p.next.line)
	case p.failure.line > 0:
		return fmt.Sprintf("%.40q on line %d tells of a failure", p.failure.name, p.failure.line)
	case p.total.number > float64(p.records):
		return fmt.Sprintf("%.40q on line %d is more than the count of its records, %d", p.total.name, p.total.line, p.records)
	case p.pageCount.number > float64(p.pages):
		return fmt.Sprintf("%.40q on line %d is more than the count of its pages, %d", p.pageCount.name, p.pageCount.line, p.pages)
	case j.lists > 0 && !j.top.proven && len(j.top.waiting) > 0:
		return fmt.Sprintf("the object on line %d is not a page of effects", j.top.waiting[0])
	}
	return ""
}
