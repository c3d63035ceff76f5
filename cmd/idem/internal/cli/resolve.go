package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/user"
	"regexp"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
	"github.com/idempotency/idempotency/cmd/idem/internal/printable"
)

const maxResolvedBodyBytes = 16 << 20

var headerFlag = regexp.MustCompile("^([!#$%&'*+.^_`|~0-9A-Za-z-]+):([^\\x00-\\x08\\x0a-\\x1f\\x7f]*)$")

type resolveFlags struct {
	reportFlags
	happened, didNotHappen bool
	doneElsewhere          bool
	acknowledge, overrule  bool
	separate               bool
	attempt, reason, by    string
	body, bodyFile         string
	status                 int
	headers                []string
}

func resolveCommand() *cobra.Command {
	var f resolveFlags
	cmd := &cobra.Command{
		Use:   "resolve ID… --happened|--did-not-happen|--done-elsewhere|--acknowledge --reason TEXT",
		Short: "Settle an unknown outcome or a saved failure",
		Long: `Settle an unknown outcome or a saved failure, after you have checked the target's own record.
Check it only once "idem show" no longer says that the attempt may still have its effect.

--happened saves the response that retries will get. It can replace a saved failure, such as a
504 for a charge that went through, and the key is never free meanwhile. By default it is status 200 and
{"outcome":"happened","id":"ID"}; a caller of Do or Step gets its result's zero value.

--did-not-happen frees the key of an unknown outcome or a saved failure, so the next retry runs.
A resumable call keeps its key and its steps instead, and the next retry goes on with it.
If the journal shows that an equal write was done under another key, it needs --separate.

--done-elsewhere is for that case: the attempt had no effect, and the work is no longer owed. It saves
a response as --happened does, but the journal does not count the attempt as a second effect.

--overrule confirms a change to a result that is final, which is a success or an operator's answer.
With --happened it replaces that, as when a 202 has got its final answer or a body was mistyped.
With --did-not-happen it frees the key, as when a 200 was really a refusal; that needs --attempt.

--acknowledge takes the record that tells of a store's loss off the list. It frees no key, and
"idem find" goes on saying that it cannot tell for that period.

If a step was lost, settle that step by its own id, and not its call: "idem show" lists them.

A key keeps its id when it runs again. Give --attempt, from "idem show", so that what you
learned of one attempt cannot settle a later one. If an attempt was settled as not having
happened and a retry has since taken the key, --happened tells the journal, closes the key if the retry
left it free, and exits with 1. For an attempt whose record has expired, only the journal is corrected.

Several records can get one decision. Give each as ID or ID:ATTEMPT, or give - to read them from
standard input, as "idem list --ids" prints them. One that is refused does not stop the others.`,
		Example: `  idem resolve 3f2a9c0d5e7b41a68c1d2e3f4a5b6c7d --happened --reason 'payment 881 at the bank' \
    --status 201 --body '{"payment":881}'
  idem resolve 3f2a9c0d5e7b41a68c1d2e3f4a5b6c7d --did-not-happen --reason 'not on the statement'
  idem list --operation 'POST /payments' --since 2h --ids > lost.txt
  idem resolve - --did-not-happen --reason 'the bank was down' < lost.txt`,
		RunE: func(cmd *cobra.Command, args []string) error {
			d, err := f.decision(cmd, args)
			if err != nil {
				return err
			}
			if isMany(args) {
				return f.resolveMany(cmd, d, args)
			}
			return f.resolveOne(cmd, d, args[0])
		},
	}
	f.register(cmd)
	f.registerSeal(cmd)
	flags := cmd.Flags()
	flags.BoolVar(&f.happened, "happened", false, "the attempt had its effect")
	flags.BoolVar(&f.didNotHappen, "did-not-happen", false, "the attempt had no effect")
	flags.BoolVar(&f.doneElsewhere, "done-elsewhere", false, "the attempt had no effect, but its work was done under another key")
	flags.BoolVar(&f.acknowledge, "acknowledge", false, "take the record of a store's loss off the list")
	flags.BoolVar(&f.overrule, "overrule", false, "change a saved success or an operator's answer")
	flags.BoolVar(&f.separate, "separate", false, "an equal write under another key is a separate one")
	flags.StringVar(&f.attempt, "attempt", "", "refuse unless the record is still that of this `ATTEMPT`")
	flags.StringVar(&f.reason, "reason", "", "how you know, for the journal (required)")
	flags.StringVar(&f.by, "by", "", "the `NAME` of who decided, for the journal (default: the system's user)")
	flags.IntVar(&f.status, "status", 0, "the response's status (default: 200, or that of the final result which it replaces)")
	flags.StringVar(&f.body, "body", "", "the response's body")
	flags.StringVar(&f.bodyFile, "body-file", "", "read the response's body from this `FILE`, or - for standard input")
	flags.StringArrayVar(&f.headers, "header", nil, "a header of the response, as `'Name: value'` (repeatable)")
	return cmd
}

func (f *resolveFlags) resolveOne(cmd *cobra.Command, d operator.Decision, arg string) error {
	src := f.sources(cmd)
	defer src.Close()
	target, err := operator.ParseTarget(arg)
	if isShortID(arg) {
		target.ID, err = recordToShow(cmd.Context(), src, []string{arg}, "", "")
	}
	if err != nil {
		return err
	}
	if target.Attempt != "" && f.attempt != "" {
		return errors.New("give the attempt either after the id or as --attempt")
	}
	d.ID, d.Attempt = target.ID, cmp.Or(target.Attempt, f.attempt)
	if d.Overrule && !d.Happened && d.Attempt == "" {
		// Else the same command, run again, would free the success of the retry that it let through.
		return errors.New(`to free a final result, give its --attempt too, from "idem show"`)
	}
	v, err := src.Resolve(cmd.Context(), d)
	switch {
	case errors.Is(err, idempotency.ErrNotFound):
		return fmt.Errorf("there is no record %s: it has expired, was freed, or is in another store; "+
			`to correct what the journal says of an expired attempt, give its --attempt, from "idem show"`, d.ID)
	case errors.Is(err, operator.ErrTwin):
		return fmt.Errorf(`%w; see "idem show %s". If that did this attempt's work, say --done-elsewhere. If they are separate writes, add --separate`, err, d.ID)
	case errors.Is(err, idempotency.ErrResultFinal):
		return fmt.Errorf("%w; if you are sure that it is wrong, add --overrule --attempt %s", err, v.Attempt)
	case err != nil:
		return err
	}
	if v.Early > 0 {
		state := "the key is free"
		if v.Next != history.NextRuns {
			state = "it is settled"
		}
		warnf(cmd, "%s, but the attempt may still take effect for %s; a retry before then could repeat it", state, printable.Wait(v.Early))
	}
	if v.Answer.Warning != "" && !v.Late() {
		warnf(cmd, "%s; to correct it, run this again with --overrule", v.Answer.Warning)
	}
	if note := v.TwinText(); note != "" && !d.Separate {
		warnf(cmd, "%s", note)
	}
	if v.EarlierFreed != "" {
		warnf(cmd, "an earlier attempt was settled as not happened; if the effect may be that one's, say so too, with --attempt %s", v.EarlierFreed)
	}
	f.warnOfNoJournal(cmd)
	if f.json {
		err = printJSON(cmd, v)
	} else {
		err = printResolution(newPage(cmd), v)
	}
	if err == nil && v.Late() {
		return errFinding
	}
	return err
}

func (f *resolveFlags) warnOfNoJournal(cmd *cobra.Command) {
	if f.Journal == "off" {
		warnf(cmd, "the journal is off, so the reason is not kept")
	}
}

func printResolution(p *page, v operator.Resolution) error {
	if v.Loss != nil {
		p.linef("The loss of records written %s is acknowledged, and has left the list. Answers about that period keep their caveat.", v.Loss)
		return p.close()
	}
	if v.Step > 0 {
		p.linef("This is %s.", operationText(v.Operation, v.Step, v.StepOf))
	}
	p.linef("%s", resolutionText(v))
	if v.Answered() {
		p.linef("The answer: %s", v.Answer.BodyText())
	}
	return p.close()
}

func resolutionText(v operator.Resolution) string {
	as := "settled as happened"
	if v.Elsewhere {
		as = "settled as done elsewhere"
	} else if v.Late() {
		as = "noted as happened"
	} else if v.Verdict == idempotency.VerdictResolvedDidNotHappen {
		as = "settled as not having happened"
	}
	return fmt.Sprintf("Attempt %s of %s is %s. %s", v.Attempt, v.ID, as, nextText(v))
}

func nextText(v operator.Resolution) string {
	switch v.Next {
	case history.NextWaitsForStep:
		return lostStepText(v.LostStep)
	case history.NextWaitsForCall:
		return fmt.Sprintf(`Its call is unknown too. To let a retry go on, run "idem resolve %s --did-not-happen", which keeps the steps.`, v.StepOf)
	default:
		return cmp.Or(v.NextText(), fmt.Sprintf(`For what a retry will do, see "idem show %s".`, cmp.Or(v.StepOf, v.ID)))
	}
}

func (f *resolveFlags) check(cmd *cobra.Command, args []string) error {
	given, answers := cmd.Flags().Changed, f.happened || f.doneElsewhere
	switch {
	case len(args) == 0:
		return errors.New("give a record's id; see idem resolve --help")
	case isMany(args) && (f.acknowledge || f.overrule || given("attempt")):
		return errors.New("--acknowledge, --overrule and --attempt go with one id; give several attempts as ID:ATTEMPT")
	case isMany(args) && (given("body") || given("body-file") || given("header")):
		return errors.New("--body, --body-file and --header go with one id, since no caller may get another's response")
	case f.doneElsewhere && (f.happened || f.didNotHappen || f.acknowledge || f.separate):
		return errors.New("--done-elsewhere is a decision of its own, and goes with no other")
	case f.acknowledge && (f.happened || f.didNotHappen):
		return errors.New("--acknowledge goes with neither --happened nor --did-not-happen")
	case !f.acknowledge && answers == f.didNotHappen:
		return errors.New("give either --happened or --did-not-happen")
	case strings.TrimSpace(f.reason) == "":
		return errors.New("give a --reason, to say how you know")
	case given("by") && strings.TrimSpace(f.by) == "":
		return errors.New("--by is empty; give a name, or leave it out for the system's user")
	case given("attempt") && strings.TrimSpace(f.attempt) == "":
		return errors.New(`--attempt is empty; "idem show" prints a record's attempt`)
	case !answers && (given("status") || given("body") || given("body-file") || given("header")):
		return errors.New("--status, --body, --body-file and --header go with --happened")
	case given("body") && given("body-file"):
		return errors.New("give either --body or --body-file")
	case given("status") && (f.status < 200 || f.status > 599):
		return fmt.Errorf("--status %d: want 200 to 599", f.status)
	}
	return nil
}

// decision names no record yet.
func (f *resolveFlags) decision(cmd *cobra.Command, args []string) (d operator.Decision, err error) {
	if err := f.check(cmd, args); err != nil {
		return d, err
	}
	resp, err := f.response(cmd)
	if err != nil {
		return d, err
	}
	return operator.Decision{
		Happened: f.happened || f.doneElsewhere, Elsewhere: f.doneElsewhere, Acknowledge: f.acknowledge, Overrule: f.overrule, Separate: f.separate,
		Reason: f.reason, By: cmp.Or(strings.TrimSpace(f.by), systemUser()), Response: *resp,
	}, nil
}

// systemUser falls back on the user's number, since a container's user often has no name.
func systemUser() string {
	if u, err := user.Current(); err == nil {
		return u.Username
	}
	return "uid " + strconv.Itoa(os.Getuid())
}

// response has a nil Body if the flags give none.
func (f *resolveFlags) response(cmd *cobra.Command) (resp *idempotency.Response, err error) {
	resp = &idempotency.Response{Status: f.status, Header: http.Header{}}
	for _, text := range f.headers {
		parts := headerFlag.FindStringSubmatch(text)
		if parts == nil {
			return nil, fmt.Errorf("--header %q: want 'Name: value', on one line", text)
		}
		resp.Header.Add(parts[1], strings.TrimSpace(parts[2]))
	}
	if cmd.Flags().Changed("body") {
		resp.Body = append([]byte{}, f.body...)
	} else if cmd.Flags().Changed("body-file") {
		if resp.Body, err = readBodyFile(cmd, f.bodyFile); err != nil {
			return nil, fmt.Errorf("--body-file: %w", err)
		}
	}
	return resp, nil
}

func readBodyFile(cmd *cobra.Command, path string) ([]byte, error) {
	in := cmd.InOrStdin()
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		in = file
	}
	body, err := io.ReadAll(io.LimitReader(in, maxResolvedBodyBytes+1))
	if len(body) > maxResolvedBodyBytes {
		return nil, fmt.Errorf("it is larger than %d bytes", maxResolvedBodyBytes)
	}
	return body, err
}
