package kubeconfig

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"gopkg.in/yaml.v3"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"
	apiv1 "k8s.io/client-go/tools/clientcmd/api/v1"
	kubeyaml "sigs.k8s.io/yaml"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/yamldoc"
)

const elsewhere = "name another file with --kubeconfig, or use --print"

// file is one of the user's kubeconfigs.
type file struct {
	path string
	// info is nil if it does not exist.
	info   fs.FileInfo
	data   []byte
	config *api.Config
}

// read takes a file that is missing, or is no plain file such as /dev/null, as empty.
func read(path string) (*file, error) {
	f := &file{path: path, config: api.NewConfig()}
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return f, nil
	}
	f.info = info
	if err == nil && info.Mode().IsRegular() {
		f.data, err = os.ReadFile(path)
		if err == nil {
			f.config, err = load(f.data)
		}
	}
	if err != nil {
		return nil, hint.With(fmt.Errorf("%s is left alone, as it cannot be read: %w", path, err), "fix it, "+elsewhere)
	}
	return f, nil
}

func load(data []byte) (*api.Config, error) {
	if _, fault := yamldoc.Read(string(data)); fault != nil {
		return nil, fault
	}
	return clientcmd.Load(data)
}

// checkWhole finds what clientcmd reads past in silence, and would so drop on writing:
// unknown and repeated keys, and further documents. Joining two kubeconfigs with cat gives those.
func checkWhole(data []byte) error {
	documents := yaml.NewDecoder(bytes.NewReader(data))
	for first := true; ; first = false {
		var keys map[string]yaml.Node
		switch err := documents.Decode(&keys); {
		case errors.Is(err, io.EOF):
			return kubeyaml.UnmarshalStrict(data, new(apiv1.Config))
		case err != nil:
			return err
		case !first && len(keys) > 0:
			return errors.New("it holds more than one YAML document")
		}
	}
}

func (f *file) exposed() bool {
	return f.info != nil && f.info.Mode().Perm()&0o077 != 0 && runtime.GOOS != "windows"
}

func (f *file) write() error {
	if err := checkWhole(f.data); err != nil {
		return hint.With(fmt.Errorf("%s is left alone, as a part of it would be lost: %w", f.path, err),
			"fix it, "+elsewhere)
	}
	// A rename would not notice.
	if f.info != nil && f.info.Mode().Perm()&0o200 == 0 {
		return hint.With(fmt.Errorf("%s is read-only", f.path), "make it writable, "+elsewhere)
	}
	return hint.With(f.replace(), "check the permissions and the free space there, "+elsewhere)
}

func (f *file) replace() error {
	data, err := clientcmd.Write(*f.config)
	if err != nil {
		return err
	}
	path, err := followLinks(f.path)
	if err != nil {
		return err
	}
	out, err := atomicfile.Create(path, 0o600)
	if err != nil {
		return err
	}
	defer out.Discard()
	_, err = out.Write(data)
	if err == nil && f.info != nil {
		err = keepOwner(out.File, f.info)
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	return out.Commit()
}

// followLinks is filepath.EvalSymlinks for a file that need not exist yet. read has ruled out a loop.
func followLinks(path string) (string, error) {
	for {
		dir, name := filepath.Split(path)
		dir, err := filepath.EvalSymlinks(dir + ".")
		if err != nil {
			return "", err
		}
		path = filepath.Join(dir, name)
		if info, err := os.Lstat(path); err != nil || info.Mode()&fs.ModeSymlink == 0 {
			return path, nil //nolint:nilerr // it is about to be created
		}
		path, err = os.Readlink(path)
		if err != nil {
			return "", err
		}
		if !filepath.IsAbs(path) {
			path = dir + string(filepath.Separator) + path // Join would drop a link before a ".."
		}
	}
}

const (
	lockTries = 40
	lockPause = 50 * time.Millisecond
)

// lock takes the lock that kubectl takes: a file beside the kubeconfig.
func lock(ctx context.Context, path string) (unlock func(), err error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, hint.With(err, elsewhere)
	}
	name := path + ".lock"
	for try := 1; ctx.Err() == nil; try++ {
		f, err := os.OpenFile(name, os.O_CREATE|os.O_EXCL|os.O_WRONLY, 0o600)
		switch {
		case err == nil:
			_ = f.Close() // it is empty
			return func() { _ = os.Remove(name) }, nil
		case !errors.Is(err, fs.ErrExist):
			return nil, hint.With(err, elsewhere)
		case try == lockTries:
			return nil, hint.With(fmt.Errorf("%s is locked by another program", path),
				"try again; if no kubectl is running, delete %s", name)
		}
		time.Sleep(lockPause)
	}
	return nil, ctx.Err()
}
