package command

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// maxFamily bounds the descriptors that a family holds.
const maxFamily = 512

// A family is a program's descendants, by their ids. A group and the lock can both miss one:
// under a terminal there is no group, a browser leaves it, and Python and Node pass on no lock.
// Only Linux lists them, and there an [os.Process] cannot come to mean a later one of its id.
type family map[int]*os.Process

func (f family) addBelow(parent *os.Process) {
	if parent.Signal(syscall.Signal(0)) != nil {
		return // its id may be another's by now
	}
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", parent.Pid))
	for _, list := range lists {
		ids, _ := os.ReadFile(list) // a thread that has ended has none
		for id := range strings.FieldsSeq(string(ids)) {
			pid, err := strconv.Atoi(id)
			if err != nil || pid <= 0 || f[pid] != nil || len(f) == maxFamily {
				continue
			}
			if p, err := os.FindProcess(pid); err == nil {
				f[pid] = p
				f.addBelow(p)
			}
		}
	}
}

// kill ends the family, with those who have joined it since.
func (f family) kill() {
	for _, p := range slices.Collect(maps.Values(f)) {
		f.addBelow(p)
	}
	for _, p := range f {
		_ = p.Kill() // most have ended
	}
}

func (f family) release() {
	for _, p := range f {
		_ = p.Release()
	}
}
