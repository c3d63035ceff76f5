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
# Read it before you use it: a write that differs from a recent one only in ignored
# fields does not run. If you have a config, copy the rules into it.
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
		inForce[op.Kind] = inForce[op.Kind] || op.Rule.Advice == UseIntent || op.Rule.Advice == Ask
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
	for _, sentence := range op.Rule.Evidence {
		comment(sentence)
	}
	for _, line := range op.settings() {
		if op.Rule.Advice == Undecided {
			comment(line[len("  "):])
		} else {
			text.WriteString(line + "\n")
		}
	}
	return text.String()
}

// settings returns the lines of an operation's rule. YAML reads valid UTF-8 that Go has quoted as Go does.
func (op Operation) settings() []string {
	name := strconv.QuoteToASCII(op.Name)
	switch op.Rule.Advice {
	case Leave:
		return nil
	case Ask:
		return []string{"  " + name + ": {repeats: ask}"}
	case UseIntent, Undecided:
	}
	// With no `fields`, all that is not ignored makes the key, so a field that was never seen tells writes apart too.
	intent := "{}"
	if len(op.Rule.Ignore) > 0 {
		var names []string
		for _, field := range op.Rule.Ignore {
			names = append(names, strconv.QuoteToASCII(field))
		}
		intent = "{ignore: [" + strings.Join(names, ", ") + "]}"
	}
	rule := []string{"    intent: " + intent, fmt.Sprintf("    ttl: %.0fm # after that, the same write runs again", soon.Minutes())}
	if op.Kind == Tool {
		return append([]string{"  " + name + ":"}, rule...)
	}
	// Every request has a Host, and unlike `single` that scope gives no caller another's response.
	return append([]string{"  - match: " + name, "    scope: {header: Host} # other credentials get no replay; name your tenant's header if you have one"}, rule...)
}
