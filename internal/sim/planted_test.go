package sim

import (
	"encoding/json"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

var plantedFlag = flag.Bool("planted", false, "plant faults in the engine, and expect the simulator to catch each")

// A plantedFault replaces text that occurs once in the root package.
type plantedFault struct {
	name           string
	sound, damaged string
	want           violation
}

var plantedFaults = []plantedFault{
	//TABLE
}

func TestPlantedFaultsAreCaught(t *testing.T) {
	if !*plantedFlag {
		t.Skip("it builds the engine once for each fault; run it with -planted")
	}
	for _, fault := range plantedFaults {
		t.Run(fault.name, func(t *testing.T) {
			out, _ := exec.CommandContext(t.Context(), "go", "test", "-vet=off", "-overlay", fault.overlay(t),
				"-run", "TestEveryHistoryKeepsTheGuarantee", ".").CombinedOutput()
			caught := regexp.MustCompile(regexp.QuoteMeta(violationPrefix+string(fault.want)) + `: in \d+ histories`).Find(out)
			if caught == nil {
				t.Fatalf("want the violation %q, got:\n%s", fault.want, out)
			}
			t.Logf("%s", caught)
		})
	}
}

// overlay writes a damaged copy of the file that has the text, and returns the
// argument for go test's -overlay. The source itself is not touched.
func (f plantedFault) overlay(t *testing.T) string {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	root, err := filepath.Abs("../..")
	check(err)
	files, err := os.ReadDir(root)
	check(err)

	dir, replace, found := t.TempDir(), map[string]string{}, 0
	for _, file := range files {
		if !strings.HasSuffix(file.Name(), ".go") || strings.HasSuffix(file.Name(), "_test.go") {
			continue
		}
		original, damaged := filepath.Join(root, file.Name()), filepath.Join(dir, file.Name())
		source, err := os.ReadFile(original)
		check(err)
		if n := strings.Count(string(source), f.sound); n > 0 {
			found, replace[original] = found+n, damaged
			check(os.WriteFile(damaged, []byte(strings.Replace(string(source), f.sound, f.damaged, 1)), 0o600))
		}
	}
	if found != 1 {
		t.Fatalf("the root package has %q %d times, want once: bring plantedFaults up to date", f.sound, found)
	}
	overlay, err := json.Marshal(struct{ Replace map[string]string }{replace})
	check(err)
	path := filepath.Join(dir, "overlay.json")
	check(os.WriteFile(path, overlay, 0o600))
	return path
}
