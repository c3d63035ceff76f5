package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency/cmd/idem/internal/printable"
	"github.com/idempotency/idempotency/cmd/idem/internal/proxy"
	"github.com/idempotency/idempotency/internal/settings"
)

// maxSampleBytes is one more than any route takes.
const maxSampleBytes = settings.RequestBytesLimit + 1

func explainCommand() *cobra.Command {
	var (
		file       configFlag
		headers    []string
		data, name string
		asJSON     bool
	)
	cmd := &cobra.Command{
		Use:   "explain METHOD PATH",
		Short: "Show which route, key and fields a request would get",
		Long: `Show which route, key and fields a request would get.

Nothing is sent, and no store is opened. It exits 1 if the request would be refused.`,
		Example: `  idem explain --config idem.yaml POST /v1/payments -H 'X-Tenant-Id: acme' -d '{"supplier":"S-1","invoice":"A-7"}'`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 2 {
				return errors.New("give a method and a path, as in: idem explain POST /v1/payments")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			cfg, err := file.load()
			if err != nil {
				return err
			}
			cfg.ProxyName = name
			body, err := sampleBody(data, cmd.InOrStdin())
			if err != nil {
				return fmt.Errorf("--data: %w", err)
			}
			r, err := sampleRequest(args[0], args[1], headers)
			if err != nil {
				return err
			}
			e, err := proxy.Explain(cfg, r.WithContext(cmd.Context()), body)
			if err != nil {
				return err
			}
			if asJSON {
				err = json.NewEncoder(cmd.OutOrStdout()).Encode(e)
			} else {
				_, err = io.WriteString(cmd.OutOrStdout(), explanationText(e))
			}
			if err == nil && e.Refusal != nil {
				return errFinding
			}
			return err
		},
	}
	file.register(cmd)
	flags := cmd.Flags()
	flags.StringArrayVarP(&headers, "header", "H", nil, "a header of the request, as `'NAME: VALUE'`")
	flags.StringVarP(&data, "data", "d", "", "the `BODY`, or @FILE, or @- for standard input; a form unless it is JSON or -H says otherwise")
	flags.StringVar(&name, "name", "", "the `NAME` of the proxy, if it has one")
	flags.BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func sampleBody(data string, stdin io.Reader) ([]byte, error) {
	path, fromFile := strings.CutPrefix(data, "@")
	if !fromFile {
		return []byte(data), nil
	}
	if path != "-" {
		f, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer f.Close()
		stdin = f
	}
	return io.ReadAll(io.LimitReader(stdin, maxSampleBytes))
}

func sampleRequest(method, target string, headers []string) (*http.Request, error) {
	u, err := url.ParseRequestURI(target)
	if err != nil || u.Opaque != "" {
		return nil, errors.New("the path is not valid: want one such as /v1/payments")
	}
	r := &http.Request{Method: strings.ToUpper(method), URL: u, Host: u.Host, RequestURI: target, Header: http.Header{}}
	for i, line := range headers {
		name, value, ok := strings.Cut(line, ":")
		if !ok || name == "" || strings.ContainsAny(name, " \t") {
			return nil, fmt.Errorf("--header number %d is not of the form 'NAME: VALUE'", i+1)
		}
		if value = strings.TrimSpace(value); strings.EqualFold(name, "Host") {
			r.Host = value
		} else {
			r.Header.Add(name, value)
		}
	}
	if len(r.Header["Content-Type"]) == 0 {
		r.Header.Set("Content-Type", "application/x-www-form-urlencoded") // as curl -d does; JSON is known by its looks
	}
	return r, nil
}

func explanationText(e proxy.Explanation) string {
	var text strings.Builder
	row := func(name, value string) {
		if value != "" {
			fmt.Fprintf(&text, "%-10s %s\n", name, printable.String(value))
		}
	}
	if e.Route == "" {
		row("route", "none, so the default: POST and PATCH with an Idempotency-Key")
	} else {
		row("route", fmt.Sprintf("%s (line %d)", e.Route, e.Line))
	}
	switch {
	case e.Guarded:
	case e.Route == "":
		row("guarded", "no: it passes through")
		return text.String()
	default:
		row("guarded", "no: without the header "+e.KeyFrom+" it passes through")
		return text.String()
	}
	row("scope", e.Scope)
	row("operation", e.Operation)
	row("key from", e.KeyFrom)
	row("key", e.Key)
	if !e.ID.IsZero() {
		row("record", e.ID.String())
	}
	for _, name := range slices.Sorted(maps.Keys(e.Fields)) {
		row("field", name+" = "+e.Fields[name])
	}
	row("ignored", strings.Join(e.Ignored, ", "))
	row("look-up", e.LookUp)
	if e.LookUpError != "" {
		row("look-up", "not possible: "+e.LookUpError)
	}
	if e.LookUpDoubt != "" {
		row("look-up", "cannot show that it is absent: "+e.LookUpDoubt)
	}
	if len(e.LookUpOmits) > 0 {
		row("look-up", "cannot show that it happened: it does not ask by "+strings.Join(e.LookUpOmits, ", "))
	}
	if e.Refusal != nil {
		row("refused", fmt.Sprintf("%d %s: %s", e.Refusal.Status, e.Refusal.Code, e.Refusal.Detail))
	}
	return text.String()
}
