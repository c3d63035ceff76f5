// Package guides_test runs the commands and the code that the guides show, and checks the manual's links.
package guides_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const readme = "../../README.md"

var (
	fenced  = regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```$")
	link    = regexp.MustCompile(`\]\(([^)#]*)(?:#([^)]+))?\)`)
	heading = regexp.MustCompile(`(?m)^#+ (.*)$`)
	// What GitHub leaves out of a heading's anchor.
	punctuation = regexp.MustCompile(`[^\w -]`)
)

func read(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return strings.ReplaceAll(string(text), "\r\n", "\n")
}

func files(t *testing.T, pattern string) []string {
	paths, err := filepath.Glob(pattern)
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	return paths
}

func squeezed(text string) string { return strings.Join(strings.Fields(text), " ") }

func TestEveryGoBlockIsAnExcerptOfTestedCode(t *testing.T) {
	var code strings.Builder
	for _, path := range files(t, "*_test.go") {
		code.WriteString(squeezed(read(t, path)))
	}
	for _, page := range append(files(t, "*.md"), readme) {
		for _, block := range fenced.FindAllStringSubmatch(read(t, page), -1) {
			if block[1] == "go" {
				assert.True(t, strings.Contains(code.String(), squeezed(block[2])), "no test has this, from %s:\n%s", page, block[2])
			}
		}
	}
}

func TestEveryLinkLeadsSomewhere(t *testing.T) {
	prose := func(page string) string { return fenced.ReplaceAllString(read(t, page), "") }
	for _, page := range append(append(files(t, "*.md"), files(t, "../*.md")...), readme) {
		for _, to := range link.FindAllStringSubmatch(prose(page), -1) {
			if strings.Contains(to[1], "://") {
				continue
			}
			target := page
			if to[1] != "" {
				target = filepath.Join(filepath.Dir(page), to[1])
			}
			if _, err := os.Stat(target); !assert.NoError(t, err, page) || to[2] == "" {
				continue
			}
			var anchors []string
			for _, h := range heading.FindAllStringSubmatch(prose(target), -1) {
				anchors = append(anchors, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(h[1]), ""), " ", "-"))
			}
			assert.Contains(t, anchors, to[2], "%s links to %s", page, target)
		}
	}
}
