package timing

import "time"

// Pause is a series of pauses that starts at First and doubles up to Max. Both
// must be positive. It is not safe for concurrent use.
type Pause struct {
	First, Max time.Duration

	last time.Duration // zero before the first pause
}

// Next returns the next pause of the series.
func (p *Pause) Next() time.Duration {
	switch {
	case p.last == 0:
		p.last = min(p.First, p.Max)
	case p.last > p.Max/2: // asked before doubling, which could overflow
		p.last = p.Max
	default:
		p.last *= 2
	}
	return p.last
}

// Reset starts the series again at First.
func (p *Pause) Reset() { p.last = 0 }
