package console_test

import (
	"bufio"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// BenchmarkPeakMemory runs "idem console" on a file of a million entries, and reports its peak resident
// memory after the home page, a search and the report. A thousandth of the writes end unknown.
func BenchmarkPeakMemory(b *testing.B) {
	for _, tt := range []struct {
		name         string
		writes       int
		write        func(w io.Writer, i int, head string)
		home, report string
	}{
		{"guarded", 500_000, writeGuarded, "Writes <b>500,000</b>", "no shadowed writes"},
		{"shadowed", 1_000_000, writeShadowed, "Writes <b>1,000,000</b>", "Writes <b>1,000,000</b>"},
	} {
		b.Run(tt.name, func(b *testing.B) {
			dir := b.TempDir()
			store, journal := "sqlite:"+filepath.Join(dir, "idem.db"), filepath.Join(dir, "journal.jsonl")
			opened, err := backend.Open(b.Context(), backend.Options{Store: store, Journal: "off", Logger: slog.New(slog.DiscardHandler)})
			require.NoError(b, err)
			require.NoError(b, opened.Close())
			file, err := os.Create(journal)
			require.NoError(b, err)
			w, first := bufio.NewWriter(file), time.Now().UTC().Add(-time.Duration(tt.writes)*time.Second)
			for i := range tt.writes {
				tt.write(w, i, fmt.Sprintf(`{"v":2,"time":%q,"id":"%032x","attempt":"%032[2]x","front":"http","operation":"POST /v1/payments",`+
					`"fields":{"invoice":"A-%d"}`, first.Add(time.Duration(i)*time.Second).Format(time.RFC3339), i+1, i))
			}
			require.NoError(b, w.Flush())
			require.NoError(b, file.Close())
			idem := testenv.BuildIdem(b)

			for b.Loop() {
				cmd := exec.Command(idem, "console", "--listen", "127.0.0.1:0", "--store", store, "--journal", "file:"+journal)
				out, err := cmd.StdoutPipe()
				require.NoError(b, err)
				testenv.StartProcess(b, cmd)
				var link string
				_, err = fmt.Fscanf(out, "Open %s", &link)
				require.NoError(b, err)
				address, token, _ := strings.Cut(link, "/?token=")
				get := func(path string) string {
					r, _ := http.NewRequestWithContext(b.Context(), http.MethodGet, address+path, nil)
					r.Header.Set("Authorization", "Bearer "+token)
					res, err := http.DefaultClient.Do(r)
					require.NoError(b, err)
					defer res.Body.Close()
					page, err := io.ReadAll(res.Body)
					require.NoError(b, err)
					return string(page)
				}
				get("/") // so that the chart and the report are wanted at once
				get("/report")
				for _, page := range []struct{ name, path, want string }{
					{"home", "/", tt.home}, {"search", "/search?q=A-400001", "1 effect"}, {"report", "/report", tt.report},
				} {
					text := get(page.path)
					for ; strings.Contains(text, "being counted"); text = get(page.path) {
						time.Sleep(time.Second)
					}
					require.Contains(b, text, page.want)
					b.ReportMetric(peakMiB(b, cmd.Process.Pid), "MiB/"+page.name)
				}
			}
		})
	}
}

func writeGuarded(w io.Writer, i int, head string) {
	verdict := "ran"
	if i%1000 == 0 {
		verdict = "unknown"
	}
	fmt.Fprintf(w, "%s,\"verdict\":\"started\"}\n%[1]s,\"verdict\":%q,\"status\":201}\n", head, verdict)
}

// writeShadowed gives a write eight fields.
func writeShadowed(w io.Writer, i int, head string) {
	effect := "done"
	if i%1000 == 0 {
		effect = "unknown"
	}
	fmt.Fprintf(w, `%s,"verdict":"shadowed","status":201,"shadow":{"key_from":"caller","fingerprint":"%032[2]x","effect":%[3]q,"delivered":true,"fields":{`+
		`"amount":"%016[4]x","currency":"%016[5]x","due":"%016[4]x","email":"%016[2]x","invoice":"%016[2]x","note":"%016[2]x","sent_at":"%016[2]x","supplier":"%016[4]x"}}}`+"\n",
		head, i, effect, i%997, 0)
}

func peakMiB(b *testing.B, pid int) float64 {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	require.NoError(b, err)
	kiB, err := strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(status)[1]))
	require.NoError(b, err)
	return float64(kiB >> 10)
}
