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
	"slices"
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

// Paths returns the files that kubectl reads, in its order: those in KUBECONFIG, or else ~/.kube/config.
func Paths() []string {
	paths := clientcmd.NewDefaultClientConfigLoadingRules().Precedence
	return slices.DeleteFunc(paths, func(path string) bool { return path == "" })
}

type Merged struct {
	Path    string
	Current string
	// Tightened is true if others could read the file before.
	Tightened bool
	// Switched is true if the entry trusted another certificate authority before.
	Switched bool
}

// Merge adds l to one of paths, which kubectl reads as one config, or renews it there.
// It becomes the current context only if there is none.
func (l *Login) Merge(ctx context.Context, paths []string) (Merged, error) {
	files := make([]*file, len(paths))
	for i, path := range paths {
		f, err := read(path)
		if err != nil {
			return Merged{}, err
		}
		files[i] = f
	}
	l.keepName(files)
	i := l.choose(files)
	if i < 0 {
		return Merged{}, hint.With(fmt.Errorf("%q names no file that can hold a kubeconfig", paths), elsewhere)
	}
	unlock, err := lock(ctx, paths[i])
	if err != nil {
		return Merged{}, err
	}
	defer unlock()
	// Until the lock was taken, kubectl could change it.
	files[i], err = read(paths[i])
	if err != nil {
		return Merged{}, err
	}

	target := files[i]
	if old := target.config.Contexts[l.Context]; old != nil && old.Cluster != l.clusterName {
		err := fmt.Errorf("%s has a context %s already, for another cluster", target.path, l.Context)
		return Merged{}, hint.With(err,
			"choose another name with --context, or remove that one with `kubectl config delete-context %s`", l.Context)
	}
	before := target.config.Clusters[l.clusterName]
	switched := before != nil && !slices.Equal(before.CertificateAuthorityData, l.cluster.CertificateAuthorityData)
	l.addTo(target.config)
	current := slices.IndexFunc(files, func(f *file) bool { return f.config.CurrentContext != "" })
	if current < 0 {
		current, target.config.CurrentContext = i, l.Context
	}
	return Merged{target.path, files[current].config.CurrentContext, target.exposed(), switched}, target.write()
}

// keepName renews the entries that were made under an earlier cluster key, so that every context on them works again.
func (l *Login) keepName(files []*file) {
	for _, f := range files {
		if old := f.config.Contexts[l.Context]; old != nil {
			if slices.Contains(l.earlierNames, old.Cluster) {
				l.clusterName = old.Cluster
			}
			return
		}
	}
}

// choose returns the file to change, or -1. The first file that defines a name wins, so
// one that has any of l's comes first. The rest is the rule of `kubectl config`.
func (l *Login) choose(files []*file) int {
	if i := slices.IndexFunc(files, func(f *file) bool {
		return f.config.Contexts[l.Context] != nil || f.config.Clusters[l.clusterName] != nil ||
			f.config.AuthInfos[l.userName()] != nil
	}); i >= 0 {
		return i
	}
	last := -1
	for i, f := range files {
		if f.info == nil {
			last = i
		} else if f.info.Mode().IsRegular() {
			return i
		}
	}
	return last
}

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
