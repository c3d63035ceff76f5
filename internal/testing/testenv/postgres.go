package testenv

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
)

// A Postgres is a real PostgreSQL server that trusts every local connection.
type Postgres struct {
	Addr string
	URL  string // of an empty database

	t         testing.TB
	bin, dir  string
	port      string
	args      []string
	databases atomic.Int64

	mu      sync.Mutex
	process *Process
}

// StartPostgres starts a server. extraArgs are such as "-c", "max_connections=20".
func StartPostgres(t testing.TB, extraArgs ...string) *Postgres {
	t.Helper()
	return startPostgres(t, extraArgs, "initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale")
}

// StartStaleStandby starts a standby that has what p has now, and never catches up.
func (p *Postgres) StartStaleStandby(t testing.TB) *Postgres {
	t.Helper()
	return startPostgres(t, []string{"-c", "primary_conninfo="}, "pg_basebackup", "-d", p.URL, "-R", "-c", "fast")
}

// startPostgres starts a server on the data directory that a program makes.
func startPostgres(t testing.TB, extraArgs []string, program string, programArgs ...string) *Postgres {
	t.Helper()
	port := FreePort(t)
	p := &Postgres{t: t, bin: postgresBin(t), args: extraArgs, port: strconv.Itoa(port), Addr: loopback(port)}
	p.URL = p.url("postgres")

	// The server may run as another user, who could not reach into t.TempDir.
	dir, err := os.MkdirTemp("", "postgres-") //nolint:usetesting // see above
	if err == nil {
		p.dir = dir
		t.Cleanup(func() {
			p.Kill()
			os.RemoveAll(dir)
		})
		err = giveToServerUser(dir)
	}
	if err != nil {
		t.Fatal(err)
	}
	p.run(t, program, append(programArgs, "-D", "data", "--no-sync")...)
	p.Restart()
	return p
}

// postgresBin finds the server's programs, which Debian keeps off the PATH.
func postgresBin(t testing.TB) string {
	t.Helper()
	if found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb"); len(found) > 0 {
		return filepath.Dir(found[len(found)-1])
	}
	path, err := filepath.EvalSymlinks(Program(t, "initdb", "apt-get install postgresql, or brew install postgresql"))
	if err != nil {
		t.Fatal(err)
	}
	return filepath.Dir(path)
}

func (p *Postgres) url(database string) string {
	return "postgres://postgres@" + p.Addr + "/" + database + "?sslmode=disable"
}

func (p *Postgres) command(name string, args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(p.bin, name), args...)
	cmd.Dir = p.dir
	asServerUser(cmd)
	return cmd
}

func (p *Postgres) run(t testing.TB, name string, args ...string) {
	t.Helper()
	if out, err := p.command(name, args...).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", name, err, out)
	}
}

// NewDatabase creates another empty database, and returns its URL.
func (p *Postgres) NewDatabase(t testing.TB) string {
	t.Helper()
	name := fmt.Sprint("test", p.databases.Add(1))
	p.run(t, "createdb", "-h", "127.0.0.1", "-p", p.port, "-U", "postgres", name)
	return p.url(name)
}

// Kill ends the server as a crash would: it must recover from its log.
func (p *Postgres) Kill() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.process == nil {
		return
	}
	// SIGKILL would leave its children and its shared memory behind.
	if p.process.cmd.Process.Signal(syscall.SIGQUIT) != nil {
		p.process.Kill()
	}
	<-p.process.Exited()
}

// Restart kills the server if it is running, and starts it again.
func (p *Postgres) Restart() {
	p.t.Helper()
	p.Kill()
	p.mu.Lock()
	defer p.mu.Unlock()
	log, err := os.Create(filepath.Join(p.dir, "log"))
	if err != nil {
		p.t.Fatal(err)
	}
	defer log.Close()
	cmd := p.command("postgres", append([]string{"-D", "data", "-h", "127.0.0.1", "-p", p.port, "-k", ""}, p.args...)...)
	cmd.Stdout, cmd.Stderr = log, log
	if p.process, err = startProcess(cmd); err != nil {
		p.process = nil
		p.t.Fatal(err)
	}
	waitUntil(p.t, "postgres has started", func() bool {
		text, _ := os.ReadFile(log.Name())
		select {
		case <-p.process.Exited():
			p.t.Fatalf("postgres did not start:\n%s", text)
		default:
		}
		return bytes.Contains(text, []byte("ready to accept "))
	})
}

// Dump returns the database at URL as plain SQL statements.
func (p *Postgres) Dump(t testing.TB) []byte {
	t.Helper()
	dump, err := p.command("pg_dump", "--inserts", "--no-owner", p.URL).Output()
	if err != nil {
		t.Fatalf("pg_dump: %v", err)
	}
	// Comments, settings and psql's own commands depend on the server's version.
	return regexp.MustCompile(`(?m)^(--.*|\\.*|SET .*|SELECT pg_catalog.set_config.*|)\n`).ReplaceAll(dump, nil)
}
