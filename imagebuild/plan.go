package imagebuild

import (
	"context"
	"fmt"
	"strings"

	"github.com/prole-image/prole-image/imagebuild/account"
	"github.com/prole-image/prole-image/imagebuild/airgap"
	"github.com/prole-image/prole-image/imagebuild/bootloader"
	"github.com/prole-image/prole-image/imagebuild/cloudinit"
	"github.com/prole-image/prole-image/imagebuild/distro"
	"github.com/prole-image/prole-image/imagebuild/draft"
	"github.com/prole-image/prole-image/imagebuild/record"
	"github.com/prole-image/prole-image/internal/manifest"
	"github.com/prole-image/prole-image/internal/netconf"
	"github.com/prole-image/prole-image/internal/plan"
)

// planner works on a draft of the image, so each part sees what those before it did.
type planner struct {
	*build
	tree    *draft.Draft
	bootDir string
	// boot and manager are found on the way, for the manifest.
	boot    manifest.Boot
	manager netconf.Manager
}

type part func() ([]plan.Change, error)

func (b *build) plan(ctx context.Context) error {
	p := &planner{build: b, tree: draft.New(b.image.Tree()), bootDir: b.image.FATDir()}
	if err := p.undoEarlierBuild(); err != nil {
		return err
	}
	// What these erase is gone for good: the record must not keep a password or a key.
	if err := p.run(p.tree.Apply, p.basePasswords, p.seedPassword, p.identity, p.swap); err != nil {
		return err
	}
	added := record.New()
	err := p.run(func(changes ...plan.Change) error { return added.Apply(p.tree, changes...) },
		p.user,
		p.files, // before the parts that may add to one of them
		p.system,
		p.kernelArgs,
		p.network,
		p.cloudInit,
		func() ([]plan.Change, error) { return p.images(ctx) },
		p.node,
	)
	if err != nil {
		return err
	}
	if err := added.Save(p.tree); err != nil {
		return err
	}
	b.warn(distro.Warnings(p.tree, b.cfg, p.bootDir)...)
	b.Changes = p.tree.Changes()
	return nil
}

func (p *planner) run(apply func(...plan.Change) error, parts ...part) error {
	for _, part := range parts {
		changes, err := part()
		if err != nil {
			return err
		}
		if err := apply(changes...); err != nil {
			return err
		}
	}
	return nil
}

func (b *build) warn(warnings ...string) { b.Warnings = append(b.Warnings, warnings...) }

func (p *planner) undoEarlierBuild() error {
	earlier, err := record.Read(p.tree)
	if err != nil {
		return err
	}
	edited, err := earlier.Undo(p.tree)
	for _, path := range edited {
		p.warn(fmt.Sprintf("%s was changed after the base was built, so it may keep settings of that build", path))
	}
	return err
}

func (p *planner) basePasswords() ([]plan.Change, error) {
	changes, locked, err := account.LockPasswords(p.tree)
	if len(locked) > 0 {
		p.warn("every card would share the base's password for " + strings.Join(locked, " and ") + ", so it is erased")
	}
	return changes, err
}

func (p *planner) seedPassword() ([]plan.Change, error) {
	return cloudinit.DropDefaultPassword(p.tree, p.bootDir)
}

func (p *planner) identity() ([]plan.Change, error) { return distro.Anonymize(p.tree, p.bootDir) }

func (p *planner) swap() ([]plan.Change, error) {
	changes, warnings, err := distro.NoSwap(p.tree)
	p.warn(warnings...)
	return changes, err
}

func (p *planner) user() ([]plan.Change, error) { return account.Plan(p.tree, p.cfg.User) }

func (p *planner) system() ([]plan.Change, error) {
	changes, warnings := distro.Timezone(p.tree, p.cfg.Timezone)
	p.warn(warnings...)
	changes = append(changes, distro.Unattended(p.tree)...)
	return append(changes, distro.SSH(p.tree, len(p.cfg.User.SSHKeys) > 0)...), nil
}

func (p *planner) kernelArgs() ([]plan.Change, error) {
	result, err := bootloader.Plan(p.tree, bootloader.Options{
		Board: p.Board, FATDir: p.bootDir, Arch: p.arch, Args: p.cfg.KernelArgs, SmallPages: p.cfg.RPi5.PageSize == "4k",
	})
	if err != nil {
		return nil, err
	}
	p.boot = result.Boot
	p.warn(result.Warnings...)
	return result.Changes, nil
}

func (p *planner) network() ([]plan.Change, error) {
	p.manager = netconf.Detect(p.tree)
	changes, warnings, err := netconf.Plan(p.tree, p.manager, p.cfg.Network, p.cfg.WiFi)
	p.warn(warnings...)
	return changes, err
}

func (p *planner) cloudInit() ([]plan.Change, error) {
	changes, warnings := cloudinit.Plan(p.tree, cloudinit.Options{
		User: p.cfg.User, UserData: p.cfg.CloudInit.UserData, BootDir: p.bootDir, OwnNetwork: p.manager != netconf.None,
	})
	p.warn(warnings...)
	return changes, nil
}

func (p *planner) images(ctx context.Context) ([]plan.Change, error) {
	changes, warnings, err := airgap.Plan(ctx, p.cfg.K3s.Images, p.arch)
	p.warn(warnings...)
	if p.airgapFile != "" {
		changes = append(changes, airgap.Stage(p.airgapFile, "k3s-airgap-images-"+p.arch+".tar.zst"))
	}
	return changes, err
}
