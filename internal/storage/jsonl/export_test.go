package jsonl

import "os"

// InterceptCommit puts f in place of each write and fsync. commit is the real one.
func (j *Journal) InterceptCommit(f func(data []byte, commit func([]byte) error) error) {
	j.commit = func(file *os.File, data []byte) error {
		return f(data, func(data []byte) error { return writeAndSync(file, data) })
	}
}
