package report

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/idempotency/idempotency/cmd/idem/internal/printable"
)

// These keep a suggestion within what a config file may have.
const (
	maxRules     = 1000
	maxRuleBytes = 1000 << 10

	maxChangesShown = 10
)

// Config returns the rules as a config file that loads, with their evidence in comments.
func (r Report) Config() string {
	var file strings.Builder
	if r.Total.Writes == 0 {
		return "# The journal has no shadowed writes in this period.\n# " + HowToStart + "\nroutes: []\n"
	}
	fmt.Fprintf(&file, `# Suggested from %s, %s to %s.
# Read it before you use it. "Will be refused" marks writes that pass today and will get an error.
# "Left out" says what to check before you uncomment a rule. If you have a config, copy the rules into it.
# Labels make writes searchable. Their values reach the journal and notices in the clear.
`, counted(r.Total.Writes, "write", "writes"), r.First.Format(time.RFC3339), r.Last.Format(time.RFC3339))
	if caveat := r.Caveat(); caveat != "" {
		file.WriteString("# Note that " + caveat + ".\n")
	}

	blocks, inForce := map[Kind][]string{}, map[Kind]bool{}
	size := 0
	for i, op := range r.Operations {
		block := op.block()
		if size += len(block) + 1; i == maxRules || size > maxRuleBytes {
			// A rule is in force only if it covers no other operation, so these stay as they are.
			fmt.Fprintf(&file, "# The %d least busy routes and tools do not fit. See --json.\n", len(r.Operations)-i)
			break
		}
		blocks[op.Kind] = append(blocks[op.Kind], block)
		inForce[op.Kind] = inForce[op.Kind] || op.Rule.inForce()
	}
	for _, section := range []struct {
		kind  Kind
		empty string
	}{{Route, "[]"}, {Tool, "{}"}} {
		if len(blocks[section.kind]) == 0 {
			continue
		}
		fmt.Fprintf(&file, "%ss:", section.kind)
		if !inForce[section.kind] {
			fmt.Fprintf(&file, " %s # remove the %[1]s when you put a rule in force", section.empty)
		}
		file.WriteString("\n" + strings.Join(blocks[section.kind], "\n"))
	}
	return file.String()
}

// block returns an operation's evidence and its rule.
func (op Operation) block() string {
	var text strings.Builder
	comment := func(line string) { text.WriteString("  # " + printable.String(line) + "\n") }
	comment(fmt.Sprintf("%s: %s, %s (%d after a lost answer).",
		op.Name, counted(op.Writes, "write", "writes"), counted(op.Repeats, "repeat", "repeats"), op.RepeatsAfterLost))
	for _, c := range op.Changes[:min(len(op.Changes), maxChangesShown)] {
		comment(c.String() + ".")
	}
	for _, cause := range op.Causes {
		comment("Will be refused: " + cause)
	}
	for _, sentence := range op.Rule.Evidence {
		comment(sentence)
	}
	if len(op.Rule.LabelsToJudge) > 0 {
		comment("To search by one of these, add it to `labels`, but only if it is no secret: " + yamlList(op.Rule.LabelsToJudge))
	}
	for _, line := range op.settings() {
		text.WriteString(line + "\n")
	}
	return text.String()
}

// inForce reports whether the config has more than comments for the rule.
func (r Rule) inForce() bool { return r.Advice == UseIntent || r.Advice == Ask || len(r.Labels) > 0 }

// settings returns the lines of an operation's rule, with what is undecided in comments.
func (op Operation) settings() []string {
	r, name := op.Rule, strconv.QuoteToASCII(op.Name)
	lines := []string{"  - match: " + name}
	if op.Kind == Tool {
		lines = []string{"  " + name + ":"}
	}
	if len(r.Labels) > 0 {
		lines = append(lines, "    labels: "+yamlList(r.Labels))
	}
	inForce := len(lines)
	switch r.Advice {
	case Leave:
	case Ask:
		lines = append(lines, "    repeats: ask")
	case UseIntent, Undecided:
		lines = append(lines, op.intentSettings()...)
	}
	switch {
	case !r.inForce() && r.Advice == Leave:
		return nil
	case !r.inForce():
		inForce = 0
	case r.Advice != Undecided:
		return lines
	}
	for i, line := range lines[inForce:] {
		lines[inForce+i] = "  # " + line[len("  "):]
	}
	return lines
}

func (op Operation) intentSettings() (lines []string) {
	var intent []string
	if len(op.Rule.Fields) > 0 {
		intent = append(intent, "fields: "+yamlList(op.Rule.Fields))
	}
	if len(op.Rule.Ignore) > 0 {
		intent = append(intent, "ignore: "+yamlList(op.Rule.Ignore))
	}
	lines = append(lines, "    intent: {"+strings.Join(intent, ", ")+"}")
	if op.Kind == Route {
		// Under a header's scope, a retry with another value runs again. Under `single`, a caller gets another's response.
		lines = append(lines,
			"    scope: shared # other credentials are refused; to keep tenants apart, name their header instead",
			"    effect: {4xx: done} # a 4xx may follow the effect, so it is replayed; remove this if your backend sends one only before it acts")
	}
	if len(op.Rule.Fields) == 0 {
		lines = append(lines, fmt.Sprintf("    ttl: %.0fm # after that, the same write runs again", soon.Minutes()))
	}
	return lines
}

// yamlList quotes names. YAML reads valid UTF-8 that Go has quoted as Go does.
func yamlList(names []string) string {
	var items []string
	for _, name := range names {
		items = append(items, strconv.QuoteToASCII(name))
	}
	return "[" + strings.Join(items, ", ") + "]"
}
