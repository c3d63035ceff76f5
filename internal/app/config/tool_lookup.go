package config

import "github.com/idempotency/idempotency/idemmcp"

func (d *decoder) lookup(n node) *idemmcp.Lookup {
	l := &idemmcp.Lookup{Arguments: map[string]string{}}
	d.mapping(n, settings{
		"tool": into(&l.Tool, d.text),
		"arguments": func(n node) {
			d.entries(n, maxEntries, func(name string, path node) { l.Arguments[name] = d.text(path) })
		},
		"found":       into(&l.Found, d.text),
		"found_text":  into(&l.FoundText, d.text),
		"absent_text": into(&l.AbsentText, d.text),
	})
	return l
}
