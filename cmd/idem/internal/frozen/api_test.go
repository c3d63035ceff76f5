package frozen_test

import (
	"bytes"
	"flag"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/cmd/idem/internal/cli"
)

const module = "github.com/idempotency/idempotency"

var update = flag.Bool("update", false, "rewrite testdata/api.txt")

func TestPublicAPIIsTheListedOne(t *testing.T) {
	const listing = "testdata/api.txt"
	now := append(goAPI(t), commandLine(t)...)
	slices.Sort(now)

	want := strings.Join(now, "\n") + "\n"
	if *update {
		require.NoError(t, os.WriteFile(listing, []byte(want), 0o600))
		return
	}
	listed, err := os.ReadFile(listing)
	require.NoError(t, err)
	assert.Equal(t, string(listed), want, "to show this change in review, run go test ./cmd/idem/internal/frozen -run API -update; "+
		"a line that goes needs an upgrade step in CHANGELOG.md")
}

// goAPI has a line for each exported name of each package that others can import.
func goAPI(t *testing.T) (lines []string) {
	list := func(args ...string) []string {
		out, err := exec.Command("go", append([]string{"list"}, args...)...).Output()
		require.NoError(t, err)
		return strings.Split(strings.TrimSpace(string(out)), "\n")
	}
	public := slices.DeleteFunc(list("-f", `{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}`, module+"/..."),
		func(path string) bool { return path == "" || strings.Contains(path, "/internal/") })
	exports := map[string]string{}
	for _, line := range list(append([]string{"-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}"}, public...)...) {
		path, file, _ := strings.Cut(line, " ")
		exports[path] = file
	}
	imports := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })

	for _, path := range public {
		pkg, err := imports.Import(path)
		require.NoError(t, err)
		for _, name := range pkg.Scope().Names() {
			if obj := pkg.Scope().Lookup(name); obj.Exported() {
				for _, line := range describe(obj) {
					lines = append(lines, pkg.Name()+": "+line)
				}
			}
		}
	}
	return lines
}

func describe(obj types.Object) (lines []string) {
	qualify := func(p *types.Package) string {
		if p == obj.Pkg() {
			return ""
		}
		return p.Name()
	}
	switch obj := obj.(type) {
	case *types.Const:
		return []string{types.ObjectString(obj, qualify) + " = " + obj.Val().ExactString()}
	case *types.TypeName:
		// An interface is one line, since a new method breaks those who implement it.
		if s, ok := obj.Type().Underlying().(*types.Struct); !ok {
			lines = append(lines, types.ObjectString(obj, qualify))
		} else {
			lines = append(lines, "type "+types.TypeString(obj.Type(), qualify)+" struct")
			for i := range s.NumFields() {
				if f := s.Field(i); f.Exported() {
					lines = append(lines, strings.TrimSpace(fmt.Sprintf("field %s.%s %s %s", obj.Name(), f.Name(), types.TypeString(f.Type(), qualify), s.Tag(i))))
				}
			}
		}
		for m := range types.NewMethodSet(types.NewPointer(obj.Type())).Methods() {
			if m.Obj().Exported() {
				lines = append(lines, "method "+obj.Name()+"."+m.Obj().Name()+strings.TrimPrefix(types.TypeString(m.Type(), qualify), "func"))
			}
		}
		return lines
	}
	return []string{types.ObjectString(obj, qualify)}
}

// commandLine has a line for each of idem's flags, with its variable if it has one.
func commandLine(t *testing.T) (lines []string) {
	find := func(pattern string, args ...string) [][]string {
		var help bytes.Buffer
		require.Zero(t, cli.Run(t.Context(), append(args, "--help"), nil, &help, io.Discard))
		return regexp.MustCompile(pattern).FindAllStringSubmatch(help.String(), -1)
	}
	for _, command := range find(`(?m)^  ([a-z]+)  +[A-Z]`) {
		for _, f := range find(`(?m)^(?: {6}|  -[^h], )(--[a-z-]+)(?:.*( \[\$\w+\]))?`, command[1]) {
			lines = append(lines, "idem: "+command[1]+" "+f[1]+f[2])
		}
	}
	return lines
}
