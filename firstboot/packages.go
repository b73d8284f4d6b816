//go:build linux

package firstboot

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const installedPackages = paths.CardDir + "/packages"

// installPackages runs beside the steps. The join does not need the internet,
// and a mount that needs one of the packages waits for it by itself.
func (n *node) installPackages(ctx context.Context) {
	if len(n.manifest.Packages) == 0 {
		return
	}
	want := strings.Join(n.manifest.Packages, " ")
	for pause := 5 * time.Second; n.read(installedPackages) != want; pause = min(2*pause, 10*time.Minute) {
		for online := false; !online; online = n.view.Load().status.Address != "" {
			select {
			case <-ctx.Done():
				return
			case <-time.After(pause):
			}
		}
		err := n.aptInstall(ctx)
		if err == nil {
			_, err = atomicfile.Write(n.path(installedPackages), []byte(want+"\n"), 0o644)
		}
		if err == nil {
			n.Log.Info("installed", "packages", want)
			n.packagesErr.Store(nil)
			return
		}
		n.Log.Warn("cannot install packages", "error", err)
		n.packagesErr.Store(new(reason.PackagesFailed.Errorf("%.300v", err)))
	}
}

func (n *node) aptInstall(ctx context.Context) error {
	apt := []string{"apt-get", "--yes", "--quiet", "-o", "DPkg::Lock::Timeout=300", "-o", "DPkg::Options::=--force-confold"}
	for _, command := range [][]string{
		{"dpkg", "--force-confold", "--configure", "--pending"}, // what a power cut left
		slices.Concat(apt, []string{"update"}),
		slices.Concat(apt, []string{"install", "--no-install-recommends", "--"}, n.manifest.Packages),
	} {
		if _, err := n.Run(ctx, command[0], command[1:]...); err != nil {
			return err
		}
	}
	return nil
}
