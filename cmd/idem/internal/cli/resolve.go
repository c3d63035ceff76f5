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
	acknowledge            bool
	attempt, reason, by    string
	body, bodyFile         string
	status                 int
	headers                []string
}

func resolveCommand() *cobra.Command {
	var f resolveFlags
	var id idempotency.ID
	cmd := &cobra.Command{
		Use:   "resolve ID --happened|--did-not-happen|--acknowledge --reason TEXT",
		Short: "Settle an unknown outcome or a saved failure",
		Long: `Settle an unknown outcome or a saved failure, after you have checked the target's own record.
Check it only once "idem show" no longer says that the attempt may still have its effect.

--happened saves the response that retries will get. It can replace a saved failure, such as a
504 for a charge that went through, and the key is never free meanwhile. By default it is status 200 and
{"outcome":"happened","id":"ID"}; a caller of Do or Step gets its result's zero value.

--did-not-happen frees the key of an unknown outcome or a saved failure, so the next retry runs.
A resumable call keeps its key and its steps instead, and the next retry goes on with it.

--acknowledge takes the record that tells of a store's loss off the list. It frees no key, and
"idem find" goes on saying that it cannot tell for that period.

If a step was lost, settle that step by its own id, and not its call: "idem show" lists them.

A key keeps its id when it runs again. Give --attempt, from "idem show", so that what you
learned of one attempt cannot settle a later one.`,
		Example: `  idem resolve 3f2a9c0d5e7b41a68c1d2e3f4a5b6c7d --happened --reason 'payment 881 at the bank' \
    --status 201 --body '{"payment":881}'
  idem resolve 3f2a9c0d5e7b41a68c1d2e3f4a5b6c7d --did-not-happen --reason 'not on the statement'`,
		Args: oneID(&id),
		RunE: func(cmd *cobra.Command, _ []string) error {
			v, err := f.resolve(cmd, id)
			if errors.Is(err, idempotency.ErrNotFound) {
				return fmt.Errorf("there is no record %s: it has expired, was freed, or is in another store", id)
			} else if err != nil {
				return err
			}
			if v.Early > 0 {
				state := "the key is free"
				if v.Next != history.NextRuns {
					state = "it is settled"
				}
				warnf(cmd, "%s, but the attempt may still take effect for %s; a retry before then could repeat it", state, printable.Wait(v.Early))
			}
			if f.Journal == "off" {
				warnf(cmd, "the journal is off, so the reason is not kept")
			}
			if f.json {
				return printJSON(cmd, v)
			}
			p := newPage(cmd)
			if v.Loss != nil {
				p.linef("The loss of records written %s is acknowledged, and has left the list. Answers about that period keep their caveat.", v.Loss)
				return p.close()
			}
			as := "not having happened"
			if f.happened {
				as = "happened"
			}
			if v.Step > 0 {
				p.linef("This is %s.", operationText(v.Operation, v.Step, v.StepOf))
			}
			p.linef("Attempt %s of %s is settled as %s. %s", v.Attempt, id, as, nextText(v))
			return p.close()
		},
	}
	f.register(cmd)
	f.registerSeal(cmd)
	flags := cmd.Flags()
	flags.BoolVar(&f.happened, "happened", false, "the attempt had its effect")
	flags.BoolVar(&f.didNotHappen, "did-not-happen", false, "the attempt had no effect")
	flags.BoolVar(&f.acknowledge, "acknowledge", false, "take the record of a store's loss off the list")
	flags.StringVar(&f.attempt, "attempt", "", "refuse unless the record is still that of this `ATTEMPT`")
	flags.StringVar(&f.reason, "reason", "", "how you know, for the journal (required)")
	flags.StringVar(&f.by, "by", "", "the `NAME` of who decided, for the journal (default: the system's user)")
	flags.IntVar(&f.status, "status", http.StatusOK, "the response's status")
	flags.StringVar(&f.body, "body", "", "the response's body")
	flags.StringVar(&f.bodyFile, "body-file", "", "read the response's body from this `FILE`, or - for standard input")
	flags.StringArrayVar(&f.headers, "header", nil, "a header of the response, as `'Name: value'` (repeatable)")
	return cmd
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

func (f *resolveFlags) check(cmd *cobra.Command) error {
	given := cmd.Flags().Changed
	switch {
	case f.acknowledge && (f.happened || f.didNotHappen):
		return errors.New("--acknowledge goes with neither --happened nor --did-not-happen")
	case !f.acknowledge && f.happened == f.didNotHappen:
		return errors.New("give either --happened or --did-not-happen")
	case strings.TrimSpace(f.reason) == "":
		return errors.New("give a --reason, to say how you know")
	case given("by") && strings.TrimSpace(f.by) == "":
		return errors.New("--by is empty; give a name, or leave it out for the system's user")
	case given("attempt") && strings.TrimSpace(f.attempt) == "":
		return errors.New(`--attempt is empty; "idem show" prints a record's attempt`)
	case !f.happened && (given("status") || given("body") || given("body-file") || given("header")):
		return errors.New("--status, --body, --body-file and --header go with --happened")
	case given("body") && given("body-file"):
		return errors.New("give either --body or --body-file")
	case f.status < 200 || f.status > 599:
		return fmt.Errorf("--status %d: want 200 to 599", f.status)
	}
	return nil
}

func (f *resolveFlags) resolve(cmd *cobra.Command, id idempotency.ID) (v operator.Resolution, err error) {
	if err := f.check(cmd); err != nil {
		return v, err
	}
	resp, err := f.response(cmd)
	if err != nil {
		return v, err
	}
	return f.sources(cmd).Resolve(cmd.Context(), operator.Decision{
		ID: id, Attempt: f.attempt, Happened: f.happened, Acknowledge: f.acknowledge,
		Reason: f.reason, By: cmp.Or(strings.TrimSpace(f.by), systemUser()), Response: *resp,
	})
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
