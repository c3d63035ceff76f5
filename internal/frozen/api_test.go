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

	"github.com/idempotency/idempotency/internal/app/cli"
)

const module = "github.com/idempotency/idempotency"

var add = flag.Bool("add", false, "add new names to testdata/api.txt")

func TestPublicAPIIsTheListedOne(t *testing.T) {
	const listing = "testdata/api.txt"
	text, err := os.ReadFile(listing)
	require.NoError(t, err)
	listed := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
	now := append(goAPI(t), commandLine(t)...)
	slices.Sort(now)

	without := func(a, b []string) []string {
		return slices.DeleteFunc(slices.Clone(a), func(s string) bool { return slices.Contains(b, s) })
	}
	require.Empty(t, without(listed, now), "these are gone or have changed, which breaks programs")
	if *add {
		require.NoError(t, os.WriteFile(listing, []byte(strings.Join(now, "\n")+"\n"), 0o600))
		return
	}
	assert.Empty(t, without(now, listed), "these are new, and will have to stay: list them with go test ./internal/frozen -add")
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
