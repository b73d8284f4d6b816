package imagebuild

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/image/base"
	"github.com/prole-image/prole-image/internal/image/debian"
	"github.com/prole-image/prole-image/internal/image/disk"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/provision/distro"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
)

// BaseDebian names the base that is made on this computer, from Debian's archive.
const BaseDebian = "debian"

// DebianBoots reports whether BaseDebian suits the board. Debian's kernel lacks the Pi 5.
func DebianBoots(board boards.Board) bool { return board.Name != "rpi5" }

func (b *build) fetchBase(ctx context.Context) error {
	if b.Base == BaseDebian {
		path, err := debian.Base(ctx, debian.Options{Cache: b.Cache, Boot: b.Board.Boot, Log: b.Log})
		if err != nil {
			return err
		}
		b.base, err = base.Open(path, b.Cache)
		if err == nil {
			b.base.Name = BaseDebian
		}
		return err
	}

	// An update hides the pins from Resolve, then puts back those of other bases.
	lock := b.Project.Lock
	pins := maps.Clone(lock.Bases)
	if b.Update {
		clear(lock.Bases)
	}
	o := base.Options{Board: b.Board, Client: b.Client, Cache: b.Cache, Lock: lock}
	o.Fetching = func() { _ = b.startPrograms(ctx) }
	if !b.DryRun {
		o.Copy = b.out.File()
	}
	var err error
	b.base, err = base.Resolve(ctx, b.Base, o)
	maps.Copy(pins, lock.Bases)
	lock.Bases = pins
	if DebianBoots(b.Board) {
		return download.Instead(err, "make a base from Debian's archive with --base debian, or name a file with --base")
	}
	return download.Instead(err, "fetch the image elsewhere, and name the file with --base")
}

// openImage opens what the plan is for: the base itself in a dry run, and
// otherwise a copy that will become the output.
func (b *build) openImage(ctx context.Context) (err error) {
	fmt.Fprintf(b.Log, "Reading the base %s\n", b.base.Name)
	var f *os.File
	if b.DryRun {
		f, err = b.base.Raw(ctx)
	} else {
		f = b.out.File()
		err = b.base.CopyTo(ctx, f)
	}
	if err != nil {
		return err
	}
	b.image, err = disk.Open(f)
	if err != nil {
		return fmt.Errorf("read image %s: %w", b.base.Name, err)
	}
	return nil
}

func (b *build) inspectBase(context.Context) (err error) {
	if p, fault := b.image.Unclean(); fault != "" {
		command, repaired := b.base.RepairCommand(p.Offset, p.Size)
		return hint.With(fmt.Errorf("partition %d of the base %s %s", p.Number, b.base.Name, fault),
			"repair it with this command, and build with --base %s\n  %s", repaired, command)
	}
	b.arch, err = b.image.Arch()
	if err != nil {
		return fmt.Errorf("read image %s: %w", b.base.Name, err)
	}
	if !b.Board.Runs(b.arch) {
		return hint.With(fmt.Errorf("the base %s is for %s, which %s cannot run", b.base.Name, b.arch, b.Board.Name),
			"choose another --board or --base; `prole-image boards` lists what goes together")
	}
	return distro.RefuseNode(b.image.Tree())
}

// pinK3s returns a file of the release that the lock pins for asked, a version or
// a channel. What the lock lacks is looked up and added to it, for the caller to
// save. Asking for something else than last time replaces the pin, and --update only moves it forwards.
func (b *build) pinK3s(ctx context.Context, asked string, kind k3srelease.Kind) (a k3srelease.Asset, err error) {
	lock, asked := b.Project.Lock, cmp.Or(asked, k3srelease.DefaultChannel)
	badPin := func(err error) error {
		err = fmt.Errorf("read %s: %w", lock.Path(), err)
		return hint.Usage(hint.With(err, `delete its "k3s" section, and build again`))
	}
	pin := lock.K3s
	var v k3srelease.Version
	// `upgrade` moves the pin past the config's version too. Only --k3s names a release exactly.
	held := pin.Asked == asked && (k3srelease.IsChannel(asked) || b.K3s != asked)
	if held {
		v, err = k3srelease.ParseVersion(pin.Version)
		if err != nil && !b.Update {
			return a, badPin(err)
		}
	}
	if !held || b.Update && b.k3s.Version == "" {
		newest, err := k3srelease.Resolve(ctx, b.Client, asked)
		if err != nil {
			return a, err
		}
		if newest.Compare(v) > 0 {
			v = newest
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
