package base

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path"
	"regexp"
	"strings"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/project/lock"
)

// Options is what Resolve works with.
type Options struct {
	Board  boards.Board
	Client *download.Client
	Cache  *download.Cache
	// Lock is read for a pin, and gains one if it has none. The caller saves it.
	Lock *lock.Lock
	// Copy, if set, is the file that CopyTo will be given, so that a download can fill it as it arrives.
	// It holds nothing of worth until CopyTo has succeeded.
	Copy *os.File
	// Fetching, if set, is called before the base is downloaded or taken from the cache.
	Fetching func()
}

// Resolve opens the base that spec names: a named base, a URL or a file, and for
// "" the board's default. A name wins over a file; ./NAME is the file.
//
// A URL may end in #sha256=HEX or #sha512=HEX. Without that it is checked against
// URL.sha256 if the server has one, and otherwise trusted once and pinned.
func Resolve(ctx context.Context, spec string, o Options) (*Base, error) {
	spec = cmp.Or(spec, o.Board.DefaultBase)
	if strings.Contains(spec, "://") {
		return o.fromURL(ctx, spec)
	}
	named, unknown := o.Board.Base(spec)
	if unknown == nil {
		return o.fromName(ctx, named)
	}
	_, missing := os.Stat(spec)
	if missing != nil && nameLike.MatchString(spec) {
		return nil, unknown
	}
	b, err := Open(spec, o.Cache)
	if errors.Is(err, os.ErrNotExist) {
		return nil, hint.Usage(hint.With(err, "check the path; `prole-image boards` lists the named bases"))
	}
	if err != nil {
		return nil, err
	}
	b.Progress = o.Client.Progress
	return b, nil
}

// nameLike matches words with no directory and no extension.
var nameLike = regexp.MustCompile(`^[\w-]+(\.\d+)*$`)

func (o Options) fromName(ctx context.Context, named boards.Base) (*Base, error) {
	key := named.Name + "/" + named.Arch
	pin, pinned := o.Lock.Bases[key]
	if !pinned {
		var err error
		pin, err = newest(ctx, o.Client, named)
		if err != nil {
			return nil, fmt.Errorf("find the newest %s: %w", named.Name, err)
		}
	}
	b, err := o.fetch(ctx, key, pin.URL, pin.Checksum, pinned)
	if err != nil {
		return nil, err
	}
	o.Lock.Bases[key] = pin
	return b, nil
}

func (o Options) fromURL(ctx context.Context, spec string) (*Base, error) {
	address, fragment, _ := strings.Cut(spec, "#")
	key := download.Redact(address)
	// A query may choose the file, and may be a credential.
	if _, query, ok := strings.Cut(address, "?"); ok {
		key += fmt.Sprintf(" (query %.8x)", sha256.Sum256([]byte(query)))
	}
	pin, pinned := o.Lock.Bases[key]
	if fragment != "" {
		sum, err := download.ParseSum(strings.Replace(fragment, "=", ":", 1))
		if err != nil {
			// An unescaped # in a password ends up here, so nothing is quoted.
			return nil, hint.Usage(hint.With(errors.New("what follows # in the base's URL is not a checksum"),
				"write #sha256=HEX or #sha512=HEX, and a # in a password as %%23"))
		}
		pin.Checksum, pinned = string(sum), false
	} else if !pinned {
		sum, err := sumBeside(ctx, o.Client, address)
		if err != nil {
			return nil, err
		}
		pin.Checksum = string(sum)
	}
	b, err := o.fetch(ctx, key, address, pin.Checksum, pinned)
	if err != nil {
		return nil, err
	}
	o.Lock.Bases[key] = lock.Base{Checksum: string(b.sum)}
	return b, nil
}

// sumBeside returns the checksum in ADDRESS.sha256, or "" if there is none to be had.
func sumBeside(ctx context.Context, client *download.Client, address string) (download.Sum, error) {
	u, err := url.Parse(address)
	if err != nil || u.RawQuery != "" || u.Path == "" {
		return "", nil //nolint:nilerr // the download itself reports a bad URL
	}
	sums, err := client.Sums(ctx, address+".sha256")
	if errors.Is(err, download.ErrUnreachable) || ctx.Err() != nil {
		return "", cmp.Or(err, ctx.Err())
	}
	// Servers deny a missing file in many ways: 403, 404, or a page with 200.
	return sumFor(sums, path.Base(u.Path)), nil
}

// sumFor picks from a file's own checksum list, where its name may differ or be left out.
func sumFor(sums map[string]download.Sum, name string) download.Sum {
	if len(sums) == 1 {
		for _, sum := range sums {
			return sum
		}
	}
	return sums[name]
}

// fetch downloads and opens a base. If pinned, the checksum is from the lock's entry key.
func (o Options) fetch(ctx context.Context, key, address, checksum string, pinned bool) (*Base, error) {
	refresh := fmt.Sprintf("delete the entry %q under \"bases\" in %s, and build again", key, o.Lock.Path())
	file := download.File{URL: address, Limit: MaxSize}
	if checksum != "" || pinned {
		var err error
		file.Sum, err = download.ParseSum(checksum)
		if err == nil && address == "" {
			err = fmt.Errorf("%s has no url", key)
		}
		if err != nil {
			return nil, hint.Usage(hint.With(fmt.Errorf("read %s: %w", o.Lock.Path(), err), "%s", refresh))
		}
	}
	name := download.Redact(address)
	var filled *os.File
	file.Follow = func(ctx context.Context, a *download.Arriving) {
		b := &Base{Name: name, Progress: o.Client.Progress, arriving: a, size: a.Total, cache: o.Cache}
		if ok, err := b.follow(ctx, o.Copy); ok && err == nil {
			filled = o.Copy
		}
	}
	if o.Fetching != nil {
		o.Fetching()
	}
	path, sum, err := o.Cache.Fetch(ctx, o.Client, file)
	if pinned && (errors.Is(err, download.ErrNotFound) || errors.Is(err, download.ErrChecksum)) {
		return nil, hint.With(err, "the pinned image may be withdrawn or replaced; to take the newest, %s", refresh)
	}
	if err != nil {
		return nil, err
	}
	b, err := open(path, name, o.Cache)
	if err != nil {
		return nil, err
	}
	b.sum, b.filled, b.Progress = sum, filled, o.Client.Progress
	return b, nil
}
