package audit

import "fmt"

// doubtAboutAbsence says why nothing can be learned from what the export lacks, or returns ""
// if it gives no cause for doubt: all was read, its rows and the journal's runs find
// each other, and no row is left over that could be a lost run's, spelled otherwise.
func (a *audit) doubtAboutAbsence() string {
	matched, missing, unmatched := false, (*subject)(nil), a.leftOutUnmatched
	for _, s := range a.subjects {
		t, effects := a.tally(s), len(s.lines)
		matched = matched || effects > 0 && t.most > 0
		if missing == nil && effects < t.due && s.filtered == 0 {
			missing = s
		}
		if unmatched == 0 && effects > t.most {
			unmatched = s.lines[effects-1]
		}
	}
	switch {
	case a.doubt != "":
		return "the export may not be whole: " + a.doubt
	case len(a.report.NoValue) > 0:
		return fmt.Sprintf("a row without a value, such as line %d, may be its effect", a.report.NoValue[0])
	case len(a.report.SpareCells) > 0:
		return fmt.Sprintf("a row with spare cells, such as line %d, may be its effect", a.report.SpareCells[0])
	case len(a.report.Uncounted) > 0:
		return fmt.Sprintf("line %d may be a row that was not counted, and there may be others", a.report.Uncounted[0].Line)
	case a.report.Effects == 0:
		return "the export has no effects at all, so it may be the wrong one"
	case !matched:
		return "no row matches any run, so the column or the export may be the wrong one"
	case missing != nil:
		return fmt.Sprintf("nor is %.60q, which succeeded; check the column, and give the export's period with --since and --until", missing.values())
	case a.leftOutUnmatched > 0:
		return fmt.Sprintf("--where left out line %d, which matches no run and may be its effect", unmatched)
	case unmatched > 0:
		return fmt.Sprintf("no attempt explains line %d, which may be its effect in another spelling", unmatched)
	}
	return ""
}
