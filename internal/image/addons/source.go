package addons

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/url"
	"path/filepath"

	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/project/lock"
)

// maxFile bounds a manifest, a chart or a repository's index.
const maxFile = 64 << 20

func readFile(path string) ([]byte, error) {
	data, err := text.ReadLimited(path, maxFile)
	if len(data) > maxFile {
		return nil, errors.New("it is larger than the limit of 64 MiB")
	}
	return data, err
}

// pinned returns what the lock says of a source, unless this build is to look afresh.
func (r *renderer) pinned(key string) lock.Addon {
	if pin, ok := r.pins[key]; ok || r.Update {
		return pin
	}
	return r.Project.Lock.Addons[key]
}

// download returns a file and its checksum, which must be want if that is given. login may be nil.
func (r *renderer) download(ctx context.Context, address, want string, login *url.Userinfo) ([]byte, string, error) {
	file := download.File{URL: address, Limit: maxFile}
	if want != "" {
		sum, err := download.ParseSum(want)
		if err != nil {
			return nil, "", hint.With(fmt.Errorf("the checksum of %s: %w", address, err), "build with --update")
		}
		file.Sum = sum
	}
	if u, err := url.Parse(address); err == nil && login != nil {
		u.User = login
		file.URL = u.String()
	}
	path, got, err := r.Cache.Fetch(ctx, r.Client, file)
	if errors.Is(err, download.ErrChecksum) {
		return nil, "", hint.With(err, "the file has changed since it was pinned; if that is right, use --update")
	} else if err != nil {
		return nil, "", download.Instead(err, "fetch the file elsewhere, and name the local copy under addons")
	}
	data, err := readFile(path)
	return data, string(got), err
}

// fetch downloads a file that the lock pins by its URL.
func (r *renderer) fetch(ctx context.Context, address string, login *url.Userinfo) ([]byte, error) {
	data, sum, err := r.download(ctx, address, r.pinned(address).Checksum, login)
	r.pins[address] = lock.Addon{Checksum: sum}
	return data, err
}

// note records the checksum of something local, which is the user's to change. The lock gets
// its path from the config's directory, or only its name if it is elsewhere.
func (r *renderer) note(path string, content []byte) {
	dir, _ := filepath.Abs(filepath.Dir(r.Project.ConfigPath)) // loading the config has done the same
	name, err := filepath.Rel(dir, path)
	if err != nil || !filepath.IsLocal(name) {
		name = filepath.Base(path)
	}
	r.pins[filepath.ToSlash(name)] = lock.Addon{Checksum: fmt.Sprintf("sha256:%x", sha256.Sum256(content))}
}
