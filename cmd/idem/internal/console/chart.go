package console

import (
	"context"
	"html/template"
	"strings"
	"time"

	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

const (
	chartDays = 14

	// These are in the units of the viewBox in numbers.html.
	barPitch, barHeight, leastBar = 20, 64, 3
)

// activity is the chart on the home page.
type activity struct {
	Days   []history.Day
	Series []series
}

// A series has a scale of its own, as unknown outcomes are too few to see beside writes.
type series struct {
	Name, Tone  string
	Total, Peak int
	Bars        []bar
}

type bar struct {
	Date            time.Time
	N, X, Y, Height int
}

func chartStart() time.Time {
	return time.Now().UTC().Truncate(24*time.Hour).AddDate(0, 0, 1-chartDays)
}

func countActivity(ctx context.Context, src *operator.Sources) (activity, error) {
	journal, err := src.Journal(ctx)
	if err != nil {
		return activity{}, err
	}
	days, err := history.Daily(ctx, journal, chartStart(), chartDays, src.Lookup)
	return activity{days, []series{
		plot("Writes", "plain", days, func(d history.Day) int { return d.Writes }),
		plot("Repeats stopped", "good", days, func(d history.Day) int { return d.Stopped }),
		plot("Unknown outcomes", "doubt", days, func(d history.Day) int { return d.Unknown }),
	}}, err
}

func plot(name, tone string, days []history.Day, value func(history.Day) int) series {
	s := series{Name: name, Tone: tone}
	for _, d := range days {
		s.Total, s.Peak = s.Total+value(d), max(s.Peak, value(d))
	}
	for i, d := range days {
		b := bar{Date: d.Date, N: value(d), X: i * barPitch, Height: 1}
		if b.N > 0 {
			b.Height = max(b.N*barHeight/s.Peak, leastBar)
		}
		b.Y = barHeight - b.Height
		s.Bars = append(s.Bars, b)
	}
	return s
}

// stats is the chart by itself. While it is being counted, the home page shows it in a frame that
// refreshes itself, since to reload the whole page would take a half-typed search away.
// Its JSON is that of "idem stats", since the chart's first day.
func (c *Console) stats(v *visit) error {
	if v.wantsJSON() {
		stats, err := readAlone(v.Context(), v.src, func(ctx context.Context, src *operator.Sources) (operator.Stats, error) {
			return src.Stats(ctx, history.Period{Since: chartStart()})
		})
		return sendJSON(v, stats, err)
	}
	v.w.Header().Set("Content-Security-Policy", strings.Replace(contentPolicy, "frame-ancestors 'none'", "frame-ancestors 'self'", 1))
	counted := c.activity.get(c, countActivity)
	if counted.err != nil {
		return counted.err
	}
	t, err := template.New("numbers.html").Funcs(words).ParseFS(pageFiles, "pages/numbers.html")
	if err != nil {
		return err
	}
	v.w.Header().Set("Content-Type", "text/html; charset=utf-8")
	return t.ExecuteTemplate(v.w, "chart alone", counted)
}
