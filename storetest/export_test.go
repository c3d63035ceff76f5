package storetest

import "context"

// Check runs one case and returns its failure, which Run would hand to t.
func Check(ctx context.Context, name string, s Subject) error {
	for _, tc := range cases {
		if tc.name == name {
			return tc.check(ctx, s)
		}
	}
	panic("storetest: no case is named " + name)
}
