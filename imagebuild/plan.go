package imagebuild

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/image/airgap"
	"github.com/prole-image/prole-image/internal/image/output"
	"github.com/prole-image/prole-image/internal/provision"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

func (b *build) plan(ctx context.Context) error {
	spec, err := b.spec(ctx)
	if err != nil {
		return err
	}
	spec.Node.Boot.Dir, spec.Partition = b.image.FATDir(), b.image.PartitionAt
	spec.Node.Base = string(b.base.Sum())
	result, err := provision.Plan(b.image.Tree(), spec)
	b.Changes = result.Changes
	b.warn(result.Warnings...)
	return err
}

func (b *build) warn(warnings ...string) { b.Warnings = append(b.Warnings, warnings...) }

// spec gathers what the earlier steps have fetched.
func (b *build) spec(ctx context.Context) (provision.Spec, error) {
	b.warnOfRole()
	lock, epoch := b.Project.Lock, b.epoch()
	credential, err := b.Project.Key.ImageCredential(b.Role, lock.Generation)
	if err != nil {
		return provision.Spec{}, fmt.Errorf("make the image credential: %w", err)
	}
	images, err := b.images(ctx)
	payload := slices.Concat([]plan.Change{
		{Op: plan.OpWrite, Path: paths.NodeBinary, Data: b.nodeBinary, Mode: 0o755, Why: "the node binary"},
		plan.WriteSecret(paths.Credential, credential.PEM(), "the image credential"),
		{Op: plan.OpWrite, Path: paths.ClockEpoch, Mode: 0o644, ModTime: epoch, Why: "the earliest time to boot with"},
		b.k3sProgram(),
	}, images, b.tailscaleFiles, b.addons)
	known := manifest.Known{Revision: lock.Revision, RevokedOperators: lock.RevokedOperators()}
	if known.Revision+len(known.RevokedOperators) > 0 {
		const why = "the cluster's revision and revoked operators"
		payload = append(payload, plan.Write(paths.Known, known.Marshal(), why))
	}
	return provision.Spec{Config: b.cfg, Board: b.Board, Payload: payload, Node: manifest.Manifest{
		ClusterID: lock.ClusterID, Role: b.Role, Arch: b.arch, Epoch: epoch, K3s: b.k3s, Tailscale: b.tailscale,
	}}, err
}

func (b *build) warnOfRole() {
	switch lock := b.Project.Lock; {
	case b.Role == config.RoleServer && b.cfg.Servers == 1:
		b.warn("the config has servers: 1, so a machine of role server gets no server slot; set servers to 3 or 5")
	case b.Role == config.RoleInit && lock.ClusterID != "":
		b.warn(fmt.Sprintf("%s pins a cluster ID, so this image joins that cluster and never starts one", lock.Path()))
	}
}

func (b *build) k3sProgram() plan.Change {
	if b.k3s.AtBoot {
		return plan.Remove(paths.K3sBinary, "each node downloads k3s")
	}
	return plan.Change{Op: plan.OpWrite, Path: paths.K3sBinary, Source: b.k3sFile, Mode: 0o755, Why: "k3s"}
}

func (b *build) images(ctx context.Context) ([]plan.Change, error) {
	changes, warnings, err := airgap.Plan(ctx, b.cfg.K3s.Images, b.arch)
	b.warn(warnings...)
	if b.airgapFile != "" {
		changes = append(changes, airgap.Stage(b.airgapFile, k3srelease.AssetName(b.arch, k3srelease.Airgap)))
	}
	return changes, err
}

// createOutput comes first, so that nobody waits for a download to learn that it cannot be written.
func (b *build) createOutput(context.Context) (err error) {
	b.out, err = output.Create(b.Output)
	return err
}

// saveProject comes before the plan, which needs the key and the epoch that won
// if two first builds run at once.
func (b *build) saveProject(context.Context) error {
	b.Project.Lock.Stamp(time.Now())
	return b.Project.Save(b.Log, b.Output)
}

func (b *build) epoch() time.Time {
	return cmp.Or(b.Epoch, b.Project.Lock.Stamp(time.Now())).UTC()
}

func (b *build) write(ctx context.Context) error {
	fmt.Fprintf(b.Log, "Writing %s for %s (%s), role %s\n", b.Output, b.Board.Name, b.arch, b.Role)
	err := b.image.Apply(ctx, b.Changes, b.epoch())
	if err == nil {
		err = b.image.Wipe(ctx)
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", b.Output, err)
	}
	return nil
}

func (b *build) verify(context.Context) error {
	if err := b.image.Verify(b.Changes); err != nil {
		return fmt.Errorf("verify %s: %w", b.Output, err)
	}
	return nil
}

func (b *build) rename(ctx context.Context) error {
	used, err := b.image.Used()
	if err != nil {
		return fmt.Errorf("map the used blocks of %s: %w", b.Output, err)
	}
	return b.out.Commit(ctx, used, b.Progress)
}
