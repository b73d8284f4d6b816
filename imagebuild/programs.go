package imagebuild

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/image/nodebin"
	"github.com/prole-image/prole-image/internal/image/tailscale"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/filesum"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// K3sAtBoot leaves each node to download and verify k3s.
const K3sAtBoot = "at-boot"

// downloads is what fetchPrograms finds.
type downloads struct {
	k3s manifest.K3s
	// tailscale is nil for an image without it.
	tailscale *manifest.Tailscale
	// These are local paths, or empty for what the image leaves out.
	k3sFile, airgapFile, tailscaleFile string
}

// checkK3s tells a file from a version, and refuses what is neither.
func (b *build) checkK3s() error {
	if b.K3s == "" || b.K3s == K3sAtBoot {
		return nil
	}
	notRelease := k3srelease.Check(b.K3s)
	if notRelease == nil {
		return nil
	}
	info, err := os.Stat(b.K3s)
	switch {
	case err == nil && info.Mode().IsRegular():
		b.k3sFile = b.K3s
		return b.checkK3sFile(b.Board.Name, b.Board.Arches...)
	case err == nil || strings.ContainsAny(b.K3s, `/\`):
		return hint.Usage(hint.With(fmt.Errorf("--k3s %s is not a file", b.K3s), "check the path"))
	}
	return hint.Usage(hint.With(fmt.Errorf("--k3s %s is not a version, a channel, a file or %s", b.K3s, K3sAtBoot),
		"%s", hint.Next(notRelease)))
}

// checkK3sFile fails unless the local binary is for one of the architectures of target.
func (b *build) checkK3sFile(target string, arches ...string) error {
	const next = "take the binary for %s from a k3s release"
	f, err := os.Open(b.k3sFile)
	if err != nil {
		return fmt.Errorf("read k3s: %w", err)
	}
	defer f.Close()
	arch, err := k3srelease.Arch(f)
	if err != nil {
		return hint.With(fmt.Errorf("read k3s from %s: %w", b.k3sFile, err), next, arches[0])
	}
	if !slices.Contains(arches, arch) {
		needs := strings.Join(arches, " or ")
		return hint.With(fmt.Errorf("the k3s in %s is for %s, but %s needs %s", b.k3sFile, arch, target, needs),
			next, arches[0])
	}
	return nil
}

// fetchPrograms gets the files of k3s and Tailscale for the base's architecture.
func (b *build) fetchPrograms(ctx context.Context) (err error) {
	b.k3s.K3sSettings = b.cfg.K3s.K3sSettings
	asked := cmp.Or(b.K3s, b.cfg.K3s.Version)
	if b.k3sFile != "" || b.K3s == K3sAtBoot {
		asked = b.cfg.K3s.Version
	}
	switch {
	case b.k3sFile != "":
		err = b.useK3sFile()
	case b.K3s == K3sAtBoot:
		err = b.leaveK3sToNode(ctx, asked)
	default:
		err = b.fetchK3s(ctx, asked)
	}
	if err == nil && b.cfg.K3s.Airgap {
		err = b.fetchAirgap(ctx, asked)
	}
	if err != nil {
		return err
	}
	return b.fetchTailscale(ctx)
}

func (b *build) useK3sFile() error {
	if err := b.checkK3sFile("the base", b.arch); err != nil {
		return err
	}
	sum, err := filesum.Of(b.k3sFile)
	if err != nil {
		return fmt.Errorf("read k3s: %w", err)
	}
	b.k3s.SHA256 = sum
	return nil
}

func (b *build) fetchK3s(ctx context.Context, asked string) error {
	asset, err := b.pinK3s(ctx, asked, k3srelease.Binary)
	if err == nil {
		fmt.Fprintf(b.Log, "Using k3s %s\n", asset.Version)
		b.k3s.Version, b.k3s.SHA256 = asset.Version.String(), asset.SHA256()
		b.k3sFile, err = asset.Cached(ctx, b.Client, b.Cache)
	}
	return download.Instead(err, "let each node download k3s with --k3s at-boot, or name a file with --k3s")
}

// leaveK3sToNode pins the release if it can, so that all nodes fetch the same one.
func (b *build) leaveK3sToNode(ctx context.Context, asked string) error {
	b.k3s.AtBoot, b.k3s.Mirror = true, b.Client.Mirror
	asset, err := b.pinK3s(ctx, asked, k3srelease.Binary)
	if err == nil {
		fmt.Fprintf(b.Log, "Each node will download k3s %s\n", asset.Version)
		b.k3s.Version, b.k3s.SHA256 = asset.Version.String(), asset.SHA256()
		return nil
	}
	if b.Update || !errors.Is(err, download.ErrUnreachable) {
		return err
	}
	b.k3s.Version = b.Project.Lock.K3s.For(asked) // a build for another architecture may have pinned it
	b.warn(fmt.Sprintf("each node will look up k3s %s by itself, since this build could not: %v", b.k3s.Version, err))
	return nil
}

func (b *build) fetchAirgap(ctx context.Context, asked string) error {
	asset, err := b.pinK3s(ctx, asked, k3srelease.Airgap)
	if err == nil {
		b.airgapFile, err = asset.Cached(ctx, b.Client, b.Cache)
	}
	if err == nil && b.k3s.Version == "" {
		b.warn(fmt.Sprintf("the air-gap images are those of k3s %s; set k3s.version if %s is another release",
			asset.Version, b.k3sFile))
	}
	return download.Instead(err, "turn k3s.airgap off, and list a local copy of the archive under k3s.images")
}

func (b *build) fetchTailscale(ctx context.Context) (err error) {
	cfg := b.cfg.Tailscale
	if cfg == nil {
		return nil
	}
	b.tailscale, b.tailscaleFile = &manifest.Tailscale{ControlURL: cfg.ControlURL}, cfg.Archive
	if cfg.Archive == "" {
		b.tailscale.Version, b.tailscaleFile, err = b.downloadTailscale(ctx)
	}
	return download.Instead(err, "name a local file in tailscale.archive")
}

// loadPrograms reads the node binary and Tailscale into memory, which unpacking the base no longer needs.
func (b *build) loadPrograms(ctx context.Context) (err error) {
	b.nodeBinary, err = nodebin.Get(ctx, b.arch, b.Cache, b.Log)
	if err != nil || b.tailscale == nil {
		return err
	}
	programs, err := tailscale.Unpack(b.tailscaleFile, b.arch)
	if err != nil {
		return hint.With(fmt.Errorf("read Tailscale from %s: %w", b.tailscaleFile, err),
			"name the static archive tailscale_VERSION_%s.tgz in tailscale.archive", b.arch)
	}
	b.tailscaleFiles = []plan.Change{
		{Op: plan.OpWrite, Path: paths.Tailscaled, Data: programs.Daemon, Mode: 0o755, Why: "Tailscale"},
		{Op: plan.OpWrite, Path: paths.Tailscale, Data: programs.Command, Mode: 0o755, Why: "Tailscale"},
	}
	return nil
}

func (b *build) downloadTailscale(ctx context.Context) (version, archive string, err error) {
	if b.Update {
		b.Project.Lock.Tailscale.Asked = ""
	}
	file, err := tailscale.Pinned(ctx, b.Client, b.Project.Lock, b.cfg.Tailscale.Version, b.arch)
	if err != nil {
		return "", "", err
	}
	version = b.Project.Lock.Tailscale.Version
	fmt.Fprintf(b.Log, "Using Tailscale %s\n", version)
	archive, _, err = b.Cache.Fetch(ctx, b.Client, file)
	return version, archive, err
}

// TailscaleReport says which Tailscale an image has.
type TailscaleReport struct {
	// Version is empty for a local archive.
	Version    string `json:"version,omitempty"`
	ControlURL string `json:"control_url,omitempty"`
}
