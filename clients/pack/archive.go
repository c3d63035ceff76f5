package main

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"time"
)

// Every member has this time, so that the same source gives the same archives.
var modified = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)

func npmTarball(about manifest, files []file) (file, error) {
	var out bytes.Buffer
	zipped := gzip.NewWriter(&out)
	archive := tar.NewWriter(zipped)
	for _, f := range files {
		if err := archive.WriteHeader(&tar.Header{Name: "package/" + f.name, Size: int64(len(f.data)), Mode: int64(f.mode), ModTime: modified}); err != nil {
			return file{}, err
		}
		if _, err := archive.Write(f.data); err != nil {
			return file{}, err
		}
	}
	err := errors.Join(archive.Close(), zipped.Close())
	return file{name: about.Name + "-" + about.Version + ".tgz", data: out.Bytes()}, err
}

var wheelPlatforms = map[string]string{
	"linux/amd64": "linux_x86_64", "linux/arm64": "linux_aarch64",
	"darwin/amd64": "macosx_12_0_x86_64", "darwin/arm64": "macosx_12_0_arm64",
	"windows/amd64": "win_amd64", "windows/arm64": "win_arm64",
}

func pythonWheel(about manifest, files []file, licence file) (file, error) {
	platform := wheelPlatforms[runtime.GOOS+"/"+runtime.GOARCH]
	if platform == "" {
		return file{}, fmt.Errorf("there is no wheel for %s/%s", runtime.GOOS, runtime.GOARCH)
	}
	name, tag := strings.ReplaceAll(about.Name, "-", "_")+"-"+about.Version, "py3-none-"+platform
	info := name + ".dist-info/"
	files = append(files,
		file{info + licence.name, licence.data, licence.mode},
		file{info + "METADATA", fmt.Appendf(nil, "Metadata-Version: 2.1\nName: %s\nVersion: %s\nSummary: %s\nLicense: MIT\nRequires-Python: >=3.10\n",
			about.Name, about.Version, about.Description), 0o644},
		file{info + "WHEEL", fmt.Appendf(nil, "Wheel-Version: 1.0\nGenerator: idem-pack\nRoot-Is-Purelib: false\nTag: %s\n", tag), 0o644},
	)
	var record []byte
	for _, f := range files {
		sum := sha256.Sum256(f.data)
		record = fmt.Appendf(record, "%s,sha256=%s,%d\n", f.name, base64.RawURLEncoding.EncodeToString(sum[:]), len(f.data))
	}
	files = append(files, file{info + "RECORD", fmt.Appendf(record, "%sRECORD,,\n", info), 0o644})

	var out bytes.Buffer
	archive := zip.NewWriter(&out)
	for _, f := range files {
		header := &zip.FileHeader{Name: f.name, Method: zip.Deflate, Modified: modified}
		header.SetMode(f.mode)
		w, err := archive.CreateHeader(header)
		if err == nil {
			_, err = w.Write(f.data)
		}
		if err != nil {
			return file{}, err
		}
	}
	err := archive.Close()
	return file{name: name + "-" + tag + ".whl", data: out.Bytes()}, err
}
