//go:build !unix || aix || solaris

package sqlstore

import (
	"errors"
	"os"
)

func lockFile(string) (*os.File, error) { return nil, errors.ErrUnsupported }
