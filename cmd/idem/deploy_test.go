//go:build linux && !race

package main_test

import (
	"debug/elf"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

func repositoryFile(t *testing.T, path string) string {
	text, err := os.ReadFile(filepath.Join("../..", path))
	require.NoError(t, err)
	return string(text)
}

func TestTheSidecarsArgumentsAndProbesWork(t *testing.T) { serveAsSidecar(t, testenv.BuildIdem(t)) }

func TestTheDockerfileBuildsAStaticBinary(t *testing.T) {
	if os.Getenv("IDEMPOTENCY_NO_SKIP") != "1" {
		t.Skip("this compiles everything again: set IDEMPOTENCY_NO_SKIP=1")
	}
	line := regexp.MustCompile(`(?m)^RUN (.*go build.*)$`).FindStringSubmatch(repositoryFile(t, "Dockerfile"))
	require.NotNil(t, line)
	require.Contains(t, line[1], "-o /out/idem ")
	binary := filepath.Join(t.TempDir(), "idem")
	build := exec.Command("sh", "-c", strings.Replace(line[1], "/out/idem", `"$0"`, 1), binary)
	build.Dir, build.Env = "../..", append(os.Environ(), "GOFLAGS=-buildvcs=false") // the image's build sees no .git
	out, err := build.CombinedOutput()
	require.NoError(t, err, "%s", out)

	file, err := elf.Open(binary)
	require.NoError(t, err)
	defer file.Close()
	for _, p := range file.Progs {
		assert.NotContains(t, []elf.ProgType{elf.PT_INTERP, elf.PT_DYNAMIC}, p.Type)
	}
	serveAsSidecar(t, binary)
}

func TestEmbeddedFilesReachTheImagesBuild(t *testing.T) {
	out, err := exec.Command("go", "list", "-deps", "-f",
		`{{if and .Module .Module.Main}}{{range .EmbedFiles}}{{$.Dir}}/{{.}}{{"\n"}}{{end}}{{end}}`, ".").Output()
	require.NoError(t, err)
	require.NotEmpty(t, out)
	root, err := filepath.Abs("../..")
	require.NoError(t, err)
	var allowed []string
	for _, m := range regexp.MustCompile(`(?m)^!(.*)$`).FindAllStringSubmatch(repositoryFile(t, ".dockerignore"), -1) {
		files, err := filepath.Glob(filepath.Join(root, m[1]))
		require.NoError(t, err)
		allowed = append(allowed, files...)
	}
	for file := range strings.Lines(string(out)) {
		assert.Contains(t, allowed, strings.TrimSpace(file), "add it to .dockerignore")
	}
}

type podProbe struct {
	HTTPGet struct{ Path, Port string } `yaml:"httpGet"`
}

func serveAsSidecar(t *testing.T, binary string) {
	var deployment struct {
		Spec struct {
			Template struct {
				Spec struct {
					Grace    int `yaml:"terminationGracePeriodSeconds"`
					Sidecars []struct {
						Args  []string
						Ports []struct {
							Name   string
							Number int `yaml:"containerPort"`
						}
						Startup   podProbe `yaml:"startupProbe"`
						Liveness  podProbe `yaml:"livenessProbe"`
						Readiness podProbe `yaml:"readinessProbe"`
					} `yaml:"initContainers"`
				}
			}
		}
	}
	require.NoError(t, yaml.Unmarshal([]byte(repositoryFile(t, "deploy/sidecar.yaml")), &deployment))
	pod := deployment.Spec.Template.Spec
	require.Len(t, pod.Sidecars, 1)
	sidecar := pod.Sidecars[0]

	// Each of the pod's ports moves to a free one on loopback. No request goes upstream.
	args, addresses := strings.Join(sidecar.Args, " ")+" ", map[string]string{}
	for _, port := range sidecar.Ports {
		listed := fmt.Sprintf("=:%d ", port.Number)
		require.Contains(t, args, listed)
		addresses[port.Name] = fmt.Sprintf("127.0.0.1:%d", testenv.FreePort(t))
		args = strings.Replace(args, listed, "="+addresses[port.Name]+" ", 1)
	}
	require.Contains(t, args, "//127.0.0.1:9000 ")
	args = strings.Replace(args, "//127.0.0.1:9000 ", fmt.Sprintf("//127.0.0.1:%d ", testenv.FreePort(t)), 1)
	cmd := exec.Command(binary, strings.Fields(args)...)
	cmd.Dir, cmd.Env, cmd.Stderr = t.TempDir(), []string{"IDEM_STORE=sqlite:idem.db"}, t.Output()
	process := testenv.StartProcess(t, cmd)
	for _, p := range []podProbe{sidecar.Startup, sidecar.Liveness, sidecar.Readiness} {
		require.Contains(t, addresses, p.HTTPGet.Port)
		require.Eventually(t, func() bool {
			resp, err := http.Get("http://" + addresses[p.HTTPGet.Port] + p.HTTPGet.Path)
			return err == nil && resp.Body.Close() == nil && resp.StatusCode == http.StatusOK
		}, time.Minute, 20*time.Millisecond, p.HTTPGet.Path)
	}
	require.NoError(t, process.Signal(syscall.SIGTERM))
	<-process.Exited()
	assert.Zero(t, cmd.ProcessState.ExitCode())

	timeout, err := time.ParseDuration(regexp.MustCompile(`--timeout=(\S+)`).FindStringSubmatch(args)[1])
	require.NoError(t, err)
	assert.Greater(t, time.Duration(pod.Grace)*time.Second, 2*(timeout+15*time.Second), "the longest drain")
}
