// Command pack writes the npm tarball and the wheel of the clients, each with this platform's binary inside.
//
//	go run ./clients/pack DIR
package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
)

func main() {
	if len(os.Args) != 2 || strings.HasPrefix(os.Args[1], "-") {
		fmt.Fprintln(os.Stderr, "usage: go run ./clients/pack DIR")
		os.Exit(2)
	}
	if err := pack(os.Args[1]); err != nil {
		fmt.Fprintln(os.Stderr, "pack:", err)
		os.Exit(1)
	}
}

// A file is one member of an archive.
type file struct {
	name string
	data []byte
	mode fs.FileMode
}

// A manifest is what both packages take from package.json.
type manifest struct{ Name, Version, Description string }

func pack(dir string) error {
	listed, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "github.com/idempotency/idempotency").Output()
	if err != nil {
		return fmt.Errorf("run this in a clone of the repository: %w", err)
	}
	root := string(bytes.TrimSpace(listed))
	var about manifest
	text, err := os.ReadFile(filepath.Join(root, "clients", "typescript", "package.json"))
	if err = errors.Join(err, json.Unmarshal(text, &about), os.MkdirAll(dir, 0o777)); err != nil {
		return err
	}
	licence, err := read(root, "LICENSE")
	if err != nil {
		return err
	}
	typescript, err := read(filepath.Join(root, "clients", "typescript"), "package.json", "index.d.ts", "src/*.js")
	if err != nil {
		return err
	}
	python, err := read(filepath.Join(root, "clients", "python"), "idem_once/*.py", "idem_once/py.typed")
	if err != nil {
		return err
	}
	binary, err := build(root)
	if err != nil {
		return err
	}

	tarball, err := npmTarball(about, append(typescript, binary, licence[0]))
	if err != nil {
		return err
	}
	binary.name = "idem_once/" + binary.name
	wheel, err := pythonWheel(about, append(python, binary), licence[0])
	if err != nil {
		return err
	}
	for _, f := range []file{tarball, wheel} {
		path := filepath.Join(dir, f.name)
		if err := os.WriteFile(path, f.data, 0o666); err != nil {
			return err
		}
		fmt.Println(path)
	}
	return nil
}

// read returns the files under dir that match the patterns, each of which must match some.
func read(dir string, patterns ...string) (files []file, _ error) {
	for _, pattern := range patterns {
		names, _ := fs.Glob(os.DirFS(dir), pattern) // the patterns are well formed
		if len(names) == 0 {
			return nil, fmt.Errorf("%s has no %s", dir, pattern)
		}
		for _, name := range names {
			data, err := os.ReadFile(filepath.Join(dir, name))
			if err != nil {
				return nil, err
			}
			files = append(files, file{name, data, 0o644})
		}
	}
	return files, nil
}

// build returns the binary. It is static, so that it runs in any container.
func build(root string) (file, error) {
	temp, err := os.MkdirTemp("", "idem-pack")
	if err != nil {
		return file{}, err
	}
	defer os.RemoveAll(temp)
	name := "idem"
	if runtime.GOOS == "windows" {
		name += ".exe"
	}
	cmd := exec.Command("go", "build", "-trimpath", "-ldflags=-s -w", "-o", filepath.Join(temp, name), "./cmd/idem")
	cmd.Dir, cmd.Env, cmd.Stderr = root, append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
	if err := cmd.Run(); err != nil {
		return file{}, fmt.Errorf("building idem: %w", err)
	}
	data, err := os.ReadFile(filepath.Join(temp, name))
	return file{"bin/" + name, data, 0o755}, err
}
