package audit

import "fmt"

// flaw says why nothing can be learned from what the export lacks, or returns ""
// if it has shown itself sound: it is whole, its rows and the journal's runs find
// each other, and no row is left over that could be a lost run's in disguise.
func (a *audit) flaw() string {
	matched, missing, stray := false, (*subject)(nil), a.leftOutStray
	for _, s := range a.subjects {
		t, effects := a.tally(s), len(s.lines)
		matched = matched || effects > 0 && t.most > 0
		if missing == nil && effects < t.due && s.filtered == 0 {
			missing = s
		}
		if stray == 0 && effects > t.most {
			stray = s.lines[effects-1]
		}
	}
	switch {
	case a.partial != "":
		return "the export may not be whole: " + a.partial
	case len(a.report.NoValue) > 0:
		return fmt.Sprintf("a row without a value, such as line %d, may be its effect", a.report.NoValue[0])
	case a.report.Effects == 0:
		return "the export has no effects at all, so it may be the wrong one"
	case !matched:
		return "no row matches any run, so the column or the export may be the wrong one"
	case missing != nil:
		return fmt.Sprintf("nor is %.60q, which succeeded; check the column, and give the export's period with --since and --until", missing.values())
	case a.leftOutStray > 0:
		return fmt.Sprintf("--where left out line %d, which matches no run and may be its effect", stray)
	case stray > 0:
		return fmt.Sprintf("no attempt explains line %d, which may be its effect in another spelling", stray)
	}
	return ""
}
