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

// plantedSeeds is far more than any fault needs, so that catching a rare one is not luck.
const plantedSeeds = "50000"

// A plantedFault replaces text that occurs once in the root package.
type plantedFault struct {
	name           string
	sound, damaged string
	want           violation
}

var plantedFaults = []plantedFault{
	{
		name: "a lapsed lease frees any key", want: twoEffects,
		sound:   "case rec.has(flagTransactional) && left != noteGaveUp:\n\t\treturn StateAbandoned",
		damaged: "case true:\n\t\treturn StateAbandoned",
	},
	{
		name: "a hook is believed before the attempt has settled", want: twoEffects,
		sound:   "case lost.settlesIn() > 0:",
		damaged: "case false:",
	},
	{
		name: "a panic counts as no effect", want: twoEffects,
		sound:   "case e.panicked && e.transactional && e.declared != EffectUnknown:",
		damaged: "case e.panicked:",
	},
	{
		name: "Do ignores the record of a nested call", want: twoEffects,
		sound:   "if a.call.outermost || a.isResuming() {",
		damaged: "if true {",
	},
	{
		name: "callers are not compared", want: wrongResponse,
		sound:   "case !a.isCallerOf(rec):",
		damaged: "case false:",
	},
	{
		name: "a commit in doubt counts as rolled back", want: toldNothingRan,
		sound:   "case known || errors.Is(err, ErrNotOwner):",
		damaged: "case known || true:",
	},
	{
		name: "a failed commit counts as saved", want: successWithoutEffect,
		sound:   "case saved:\n\t\treturn ans",
		damaged: "case saved || !known:\n\t\treturn ans",
	},
	{
		name: "a slow claim is not withdrawn", want: blockedForNothing,
		sound:   "time.Since(a.claimSent) > slowClaim",
		damaged: "false",
	},
	{
		name: "a withdrawal is not looked for", want: blockedForNothing,
		sound:   "case left == noteWithdrawn:",
		damaged: "case false:",
	},
	{
		name: "a copy of a save brings a freed failure back", want: freedRecordCameBack,
		sound:   "return f.state == StateFreed && f.has(flagGaveUp) && f.freed == attempt",
		damaged: "return false",
	},
	{
		name: "a step's failure counts as its result", want: bothBranches,
		sound:   "EndsStep: a.call.step != nil,\n\t\t\tHasLookUp: a.call.Reconcile != nil,",
		damaged: "",
	},
	{
		name: "a failure is saved though there is a look-up", want: failureBelieved,
		sound:   "HasLookUp: a.call.Reconcile != nil,",
		damaged: "",
	},
	{
		name: "a resumed call gets new steps", want: twoEffects,
		sound:   "a.window, a.resumes = w, from",
		damaged: "a.window, a.resumes, w.use = w, from, a.owner",
	},
	{
		name: "a call with steps behind it frees its key", want: twoEffects,
		sound:   "res.Effect == EffectNone && !a.keepsKey() && h.stillHolds()) {",
		damaged: "res.Effect == EffectNone) {\n\t\th.steps, a.resumes = nil, Owner{}",
	},
	{
		name: "a window never closes", want: twoEffects,
		sound:   "return max(w.elapsed+recordAge, time.Since(w.opened))",
		damaged: "return 0",
	},
	{
		name: "an operator frees a call that has steps", want: twoEffects,
		sound:   "} else if r.window != nil && r.step == nil {",
		damaged: "} else if false {",
	},
	{
		name: "a handler goes on after an unknown step", want: bothBranches,
		sound:   "s.stop = cmp.Or(s.stop, stop)\n\treturn s.stop",
		damaged: "return stop",
	},
	{
		name: "a failure without effect is not made final", want: bothBranches,
		sound:   "if s.undecided = nil; w == nil {",
		damaged: "if s.undecided = nil; true {",
	},
	{
		name: "an operator frees a step's failure", want: bothBranches,
		sound:   "if r.window != nil || r.step != nil {",
		damaged: "if r.window != nil {",
	},
	{
		name: "code may end while a recorded step lies ahead", want: successWithoutEffect,
		sound:   "stop != nil || !s.h.resumed {",
		damaged: "true {",
	},
	{
		name: "a lost call is never resumed", want: neverEnds,
		sound:   "case next != nil:",
		damaged: "case false:",
	},
	{
		name: "a failed notice counts as told", want: noticeLost,
		sound:   "will be tried again\", &message[0], err)\n\t\treturn err",
		damaged: "will be tried again\", &message[0], err)",
	},
	{
		name: "a watcher does not wait for an attempt to settle", want: falseFinding,
		sound:   "case f.settlesIn() > 0:",
		damaged: "case false:",
	},
	{
		name: "a watcher frees what did not happen", want: watcherFreed,
		sound:   "} else if u.Finding == EffectNone {",
		damaged: "} else if u.Finding == EffectNone {\n\t\t_ = w.g.free(ctx, &f, newOwner(time.Now()))",
	},
	{
		name: "an older attempt's record is left in a mark's place", want: ranAgainUnasked,
		sound:   "return f.time.Before(written) || asked.Add(-f.Age).Before(written)",
		damaged: "return false",
	},
	{
		name: "a claim that was released is left after it has come back", want: blockedForNothing,
		sound:   "return store.release(ctx, e.ID, e.Owner) // in case its claim has come back",
		damaged: "return nil",
	},
	{
		name: "a call that has looked at its group does not join it", want: twoEffects,
		sound:   "slices.Concat(self, kept)",
		damaged: "slices.Concat([]member{{claimKey: claimKey{owner: self[0].owner}}}, kept)",
	},
	{
		name: "a spelling runs beside a transaction that can still commit", want: twoEffects,
		sound:   "// Its transaction can commit for as long as the record is its own.",
		damaged: "return nil, nil",
	},
	{
		name: "a transaction that has been without its key commits unasked", want: twoEffects,
		sound:   "if !a.holder.claimedAgain && !a.claimInDoubt {",
		damaged: "if true {",
	},
	{
		name: "a group expires before a result that was found late", want: ranBesideRecord,
		sound:   "a.unknownTTL+a.findingTTL()",
		damaged: "a.unknownTTL",
	},
	{
		name: "a lost group is put back without its members", want: twoEffects,
		sound:   "written.noteJoining(a.id, id, a.groupTTL())",
		damaged: "",
	},
	{
		name: "a freed spelling holds the others back", want: heldByNothing,
		sound:   "if call.State != StateFreed {",
		damaged: "if true {",
	},
}

func TestPlantedFaultsAreCaught(t *testing.T) {
	if !*plantedFlag {
		t.Skip("it builds the engine once for each fault; run it with -planted")
	}
	for _, fault := range plantedFaults {
		t.Run(fault.name, func(t *testing.T) {
			out, _ := exec.CommandContext(t.Context(), "go", "test", "-vet=off", "-overlay", fault.overlay(t),
				"-run", "TestEveryHistoryKeepsTheGuarantee", "-cpu", "1", ".", "-shrink=false", "-seeds", plantedSeeds, "-until", string(fault.want)).CombinedOutput()
			caught := regexp.MustCompile(regexp.QuoteMeta(violationPrefix+string(fault.want)) + `: at seed \d+`).Find(out)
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
	root, err := filepath.Abs("../../..")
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
