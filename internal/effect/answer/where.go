package answer

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/idempotency/idempotency/internal/jsontree"
)

// A Condition asks that a member has one of some values.
type Condition struct {
	Name   string   // dotted; it reaches into objects, and into each item of an array
	Values []string // a string's content, or the JSON of a number, true, false or null
}

// Where is conditions that must all hold.
type Where []Condition

// A Fit says how far a document meets conditions.
type Fit uint8

// The fits. Of several conditions, the least counts.
const (
	Not     Fit = iota
	Unclear     // a member is given twice, or it or its value differs only in letter case
	Partly      // some items of an array fit, and others do not
	Wholly
)

// Validate reports the first mistake in the conditions.
func (w Where) Validate() error {
	for _, c := range w {
		switch {
		case slices.Contains(strings.Split(c.Name, "."), ""):
			return fmt.Errorf("has %.64q: want a member's name or dotted path, such as error.code", c.Name)
		case len(c.Values) == 0:
			return fmt.Errorf("has no value for %.64q, so nothing would fit", c.Name)
		}
	}
	return nil
}

// Fit holds a document against the conditions. An array is a batch of documents.
func (w Where) Fit(doc jsontree.Value) Fit {
	if len(w) > 0 && doc.Kind() == jsontree.Array {
		return fitOfItems(doc, w.Fit)
	}
	fit := Wholly
	for _, c := range w {
		fit = min(fit, c.fit(doc, c.Name))
	}
	return fit
}

// fit follows what is left of the name from v.
func (c Condition) fit(v jsontree.Value, path string) Fit {
	switch kind := v.Kind(); {
	case kind == jsontree.Array:
		return fitOfItems(v, func(item jsontree.Value) Fit { return c.fit(item, path) })
	case kind == jsontree.Missing, (kind == jsontree.Object) == (path == ""):
		return Not
	case path == "":
		return c.FitText(v.Text())
	}
	name, rest, _ := strings.Cut(path, ".")
	member, err := v.Only(name)
	if err != nil {
		return Unclear
	}
	return c.fit(member, rest)
}

// FitText holds one value against the condition.
func (c Condition) FitText(text string) Fit {
	switch {
	case slices.ContainsFunc(c.Values, func(want string) bool { return want == text || sameNumber(want, text) }):
		return Wholly
	case slices.ContainsFunc(c.Values, func(want string) bool { return strings.EqualFold(want, text) }):
		return Unclear
	}
	return Not
}

// sameNumber takes 7.0 for 7, in the range in which a float64 tells integers apart.
func sameNumber(a, b string) bool {
	if !jsontree.IsNumber(a) || !jsontree.IsNumber(b) {
		return false
	}
	x, _ := strconv.ParseFloat(a, 64) // out of range, it is infinite
	y, _ := strconv.ParseFloat(b, 64)
	return x == y && math.Abs(x) < 1<<53
}

func fitOfItems(array jsontree.Value, fit func(jsontree.Value) Fit) Fit {
	least, most := Wholly, Not
	for item := range array.Items() {
		f := fit(item)
		least, most = min(least, f), max(most, f)
	}
	if most == Wholly && least != Wholly {
		return Partly
	}
	return most
}
