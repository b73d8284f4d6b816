package k3srelease

import (
	"cmp"
	"context"
	"fmt"

	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/project/lock"
)

// Pinned returns a file of the release that the lock pins for asked, a version or
// a channel. What the lock lacks is looked up and added to it, for the caller to
// save. Asking for something else than last time replaces the pin.
func Pinned(ctx context.Context, client *download.Client, lk *lock.Lock, asked, arch string, kind Kind) (Asset, error) {
	asked = cmp.Or(asked, defaultChannel)
	badPin := func(err error) error {
		return hint.Usage(hint.With(fmt.Errorf("read %s: %w", lk.Path(), err), `delete its "k3s" section, and build again`))
	}

	var v Version
	var err error
	if lk.K3s.Asked == asked && channelPattern.MatchString(asked) {
		if v, err = ParseVersion(lk.K3s.Version); err != nil {
			return Asset{}, badPin(err)
		}
	} else if v, err = Resolve(ctx, client, asked); err != nil {
		return Asset{}, err
	}

	pin := lock.Release{Asked: asked, Version: v.String(), Assets: lk.K3s.Assets}
	if pin.Version != lk.K3s.Version {
		pin.Assets = map[string]string{}
	}
	a, err := locate(v, arch, kind)
	if err != nil {
		return Asset{}, err
	}
	if sum, ok := pin.Assets[a.Name]; ok {
		if a, err = NewAsset(v, arch, kind, sum); err != nil {
			return Asset{}, badPin(err)
		}
	} else if a, err = Lookup(ctx, client, v, arch, kind); err != nil {
		return Asset{}, err
	}
	pin.Assets[a.Name] = string(a.Sum)
	lk.K3s = pin
	return a, nil
}
