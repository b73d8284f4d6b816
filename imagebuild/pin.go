package imagebuild

import (
	"cmp"
	"context"
	"fmt"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
)

// pinK3s returns a file of the release that the lock pins for asked, a version or
// a channel. What the lock lacks is looked up and added to it, for the caller to
// save. Asking for something else than last time replaces the pin.
func (b *build) pinK3s(ctx context.Context, asked string, kind k3srelease.Kind) (a k3srelease.Asset, err error) {
	lock, asked := b.Project.Lock, cmp.Or(asked, k3srelease.DefaultChannel)
	badPin := func(err error) error {
		err = fmt.Errorf("read %s: %w", lock.Path(), err)
		return hint.Usage(hint.With(err, `delete its "k3s" section, and build again`))
	}
	pin := lock.K3s
	var v k3srelease.Version
	if pin.Asked == asked && k3srelease.IsChannel(asked) {
		v, err = k3srelease.ParseVersion(pin.Version)
		if err != nil {
			return a, badPin(err)
		}
	} else {
		v, err = k3srelease.Resolve(ctx, b.Client, asked)
		if err != nil {
			return a, err
		}
	}
	if pin.Version != v.String() {
		pin.Version, pin.Assets = v.String(), map[string]string{}
	}
	if sum, ok := pin.Assets[k3srelease.AssetName(b.arch, kind)]; ok {
		a, err = k3srelease.NewAsset(v, b.arch, kind, sum)
		if err != nil {
			return a, badPin(err)
		}
	} else {
		a, err = k3srelease.Lookup(ctx, b.Client, v, b.arch, kind)
		if err != nil {
			return a, err
		}
	}
	pin.Asked, pin.Assets[a.Name] = asked, string(a.Sum)
	lock.K3s = pin
	return a, nil
}
