// Package provision plans the files that make a system a node. One plan serves an
// image, a node that `apply` changes, and a machine that is installed in place.
package provision

import (
	"bytes"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/lib/filesum"
	"github.com/prole-image/prole-image/internal/provision/account"
	"github.com/prole-image/prole-image/internal/provision/bootloader"
	"github.com/prole-image/prole-image/internal/provision/cloudinit"
	"github.com/prole-image/prole-image/internal/provision/distro"
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/provision/record"
	"github.com/prole-image/prole-image/internal/provision/scrub"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

type Target int

const (
	Image Target = iota
	// Running is a machine that has booted. Its plan holds only what differs.
	Running
)

// Spec is all that a plan is made from.
type Spec struct {
	Target Target
	Config *config.Config
	Board  boards.Board
	// Entry is a running machine's under the config's nodes. An image holds the settings of all entries.
	Entry config.Node
	// Node holds what is not the config's to say: role, architecture, epoch, the
	// pinned cluster, Boot.Dir, the releases of k3s and Tailscale, and InPlace.
	// For a node that runs, it is that node's manifest.
	Node manifest.Manifest
	// Payload is what the caller has fetched or made: programs, images, the credential and the add-ons.
	Payload []plan.Change
	// Partition looks up the partitions of an image.
	Partition scrub.Partition
	// Keep, if set, puts back last what a running node has added to the planned files.
	Keep func(plan.Tree) ([]plan.Change, error)
}

type Result struct {
	Changes  []plan.Change
	Warnings []string
	Manifest *manifest.Manifest
}

// planner works on a draft, so each part sees what those before it did.
type planner struct {
	Spec
	Result
	tree *draft.Draft
	// boot and manager are found on the way, for the manifest.
	boot    manifest.Boot
	manager netconf.Manager
	// boardConfig still has the entries' own settings. Config has those of Entry at its top.
	boardConfig *config.Config
}

func newPlanner(base plan.Tree, s Spec) *planner {
	p := &planner{Spec: s, tree: draft.New(base), boot: manifest.Boot{Dir: s.Node.Boot.Dir}}
	p.boardConfig = s.Config.ForBoard(s.Board.Name)
	p.Config = p.boardConfig.ForMachine(s.Entry)
	return p
}

type part func() ([]plan.Change, error)

// Plan changes nothing.
func Plan(base plan.Tree, s Spec) (Result, error) {
	p := newPlanner(base, s)
	// What unrecorded erases is gone for good: the record must not keep a password or a key.
	var unrecorded, recorded []part
	switch {
	case s.Target == Image:
		if err := distro.CheckInit(base); err != nil {
			return Result{}, err
		}
		unrecorded = []part{p.basePasswords, p.machineID, p.name, p.swap, p.scrub, p.headless}
		// files comes before the parts that may add to one of them.
		recorded = []part{
			p.user, p.files, p.timezone, p.host, p.system, p.kernelArgs, p.network, p.cloudInit, p.entries, p.node,
		}
	case s.Node.InPlace == nil:
		unrecorded = []part{p.formerKeys}
		recorded = []part{p.user, p.files, p.timezone, p.host, p.system, p.kernelArgs, p.network, p.node}
	default:
		recorded = []part{p.files, p.timezone, p.host, p.kernelArgsIfPossible, p.networkAside, p.node}
	}

	added, edited, err := p.undoEarlierPlan()
	if err == nil {
		err = run(p.tree.Apply, unrecorded...)
	}
	if err == nil {
		err = run(func(changes ...plan.Change) error { return added.Apply(p.tree, changes...) }, recorded...)
	}
	if err == nil && s.Keep != nil {
		err = run(p.tree.Apply, func() ([]plan.Change, error) { return s.Keep(p.tree) })
	}
	if err == nil {
		err = added.Save(p.tree)
	}
	if err != nil {
		return Result{}, err
	}
	for _, path := range edited {
		if _, planned := added.Files[path]; s.Target == Image {
			p.warn(path + " was changed after the base was built, so it may keep settings of that build")
		} else if !planned {
			p.warn(path + " has been changed on the machine, so it stays though the config no longer asks for it")
		}
	}
	p.Changes = p.tree.Changes()
	if s.Target == Image {
		p.warn(distro.Warnings(p.tree, p.Config)...)
	} else {
		p.Changes = differing(draft.New(base), p.Changes, s.Node.Boot.Dir)
	}
	return p.Result, nil
}

func run(apply func(...plan.Change) error, parts ...part) error {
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

func (p *planner) warn(warnings ...string) { p.Warnings = append(p.Warnings, warnings...) }

// undoEarlierPlan returns the record to go on with, and the paths that someone has changed since.
func (p *planner) undoEarlierPlan() (kept *record.Record, edited []string, err error) {
	earlier, err := record.Read(p.tree)
	if err != nil {
		return nil, nil, err
	}
	kept = record.New()
	if p.Target == Running {
		kept = earlier.TakeLasting()
	}
	edited, err = earlier.Undo(p.tree)
	return kept, edited, err
}

func (p *planner) basePasswords() ([]plan.Change, error) {
	changes, locked, err := account.LockPasswords(p.tree)
	if len(locked) > 0 {
		users := strings.Join(locked, " and ")
		p.warn("every machine would share the base's password for " + users + ", so it is erased")
	}
	return changes, err
}

func (p *planner) machineID() ([]plan.Change, error) {
	changes := distro.ForgetMachineID(p.tree)
	if changes != nil {
		p.warn("took out of the base: its machine ID (" + changes[0].Path + ")")
	}
	return changes, nil
}

// scrub changes the draft itself, since each of its rules reads what those before it left.
func (p *planner) scrub() ([]plan.Change, error) {
	o := scrub.Options{Board: p.Board, BootDir: p.boot.Dir, KernelArgs: p.Config.KernelArgs, Partition: p.Partition}
	mounts := p.Config.Storage.Mounts
	for _, n := range p.Config.Nodes {
		if n.Storage != nil {
			mounts = slices.Concat(mounts, n.Storage.Mounts)
		}
	}
	for _, m := range mounts {
		o.Required = append(o.Required, m.Path)
	}
	report, err := scrub.Base(p.tree, o)
	p.warn(report...)
	return nil, err
}

func (p *planner) swap() ([]plan.Change, error) {
	changes, warnings, err := distro.NoSwap(p.tree)
	p.warn(warnings...)
	return changes, err
}

func (p *planner) headless() ([]plan.Change, error) { return bootloader.Headless(p.tree, p.boot.Dir) }

// formerKeys withdraws the keys that the config has dropped, also from a file that someone has added to.
func (p *planner) formerKeys() ([]plan.Change, error) {
	var dropped []string
	for _, key := range p.Node.SSHKeys {
		if p.Node.User != p.Config.User.Name || !slices.Contains(p.Config.User.SSHKeys, key) {
			dropped = append(dropped, key)
		}
	}
	if dropped == nil {
		return nil, nil
	}
	return account.Withdraw(p.tree, p.Node.User, dropped)
}

func (p *planner) user() ([]plan.Change, error) { return account.Plan(p.tree, p.Config.User) }

func (p *planner) timezone() ([]plan.Change, error) {
	changes, warnings := distro.Timezone(p.tree, p.Config.Timezone)
	p.warn(warnings...)
	return changes, nil
}

func (p *planner) host() ([]plan.Change, error) {
	changes := distro.Host(p.tree, p.Config.Host, p.Config.Packages)
	return changes, p.refuseFiles(changes)
}

func (p *planner) system() ([]plan.Change, error) {
	return append(distro.Unattended(p.tree), distro.SSH(p.tree, len(p.Config.User.SSHKeys) > 0)...), nil
}

// kernelArgs lasts, since a kernel update rewrites those files. The boot loader's own ledger takes old arguments out.
func (p *planner) kernelArgs() ([]plan.Change, error) {
	result, err := bootloader.Plan(p.tree, bootloader.Options{
		Board: p.Board, FATDir: p.boot.Dir, Arch: p.Node.Arch, Args: p.Config.KernelArgs,
		ConfigTxt: p.Config.ConfigTxt, SmallPages: p.Config.RPi5.PageSize == "4k",
	})
	if err != nil {
		return nil, err
	}
	p.boot = result.Boot
	if p.Target == Image {
		p.warn(result.Warnings...)
	}
	return plan.Last(result.Changes...), nil
}

// kernelArgsIfPossible lets a PC have another boot loader than GRUB, as its kernel needs no flags.
func (p *planner) kernelArgsIfPossible() ([]plan.Change, error) {
	changes, err := p.kernelArgs()
	if optional := p.Board.Boot == boards.BootGRUB && len(p.Config.KernelArgs) == 0; optional {
		return changes, nil
	}
	return changes, err
}

func (p *planner) network() ([]plan.Change, error) {
	p.manager = netconf.Detect(p.tree)
	changes, warnings, err := netconf.Plan(p.tree, p.manager, p.Config.Network, p.Config.WiFi)
	if p.Target == Image {
		p.warn(warnings...)
	}
	return changes, err
}

// networkAside only has the managers leave cluster interfaces alone, on a machine whose network is its owner's.
func (p *planner) networkAside() ([]plan.Change, error) {
	changes, _, err := netconf.Plan(p.tree, netconf.None, p.Config.Network, nil)
	return changes, err
}

// cloudInit is for a first boot alone.
func (p *planner) cloudInit() ([]plan.Change, error) {
	changes, warnings := cloudinit.Plan(p.tree, cloudinit.Options{
		User: p.Config.User, UserData: p.Config.CloudInit.UserData, Content: p.Config.CloudInit.Content,
		BootDir: p.boot.Dir, OwnNetwork: p.manager != netconf.None,
	})
	p.warn(warnings...)
	return plan.Last(changes...), nil
}

// differing drops the changes that would leave tree as it is. The record alone is no reason to write.
func differing(tree plan.Tree, changes []plan.Change, fatDir string) []plan.Change {
	changes = slices.DeleteFunc(changes, func(c plan.Change) bool {
		info, err := tree.Lstat(draft.Name(c.Path))
		if err != nil || c.Op == plan.OpRemove {
			return false
		}
		if c.Op == plan.OpSymlink {
			target, _ := tree.ReadLink(draft.Name(c.Path))
			return target == c.Target
		}
		const modeBits = fs.ModePerm | fs.ModeSetuid | fs.ModeSetgid | fs.ModeSticky
		uid, gid := draft.Owner(info)
		onFAT := fatDir != "" && strings.HasPrefix(c.Path, fatDir+"/")
		if !onFAT && (info.Mode()&modeBits != c.Mode || uid != c.UID || gid != c.GID) {
			return false
		}
		if c.Op == plan.OpMkdir {
			return info.IsDir()
		}
		return info.Mode().IsRegular() && sameContent(tree, c)
	})
	if len(changes) == 1 && changes[0].Path == record.Path {
		return nil
	}
	return changes
}

func sameContent(tree plan.Tree, c plan.Change) bool {
	have, want := digest(tree.Open(draft.Name(c.Path))), digest(io.NopCloser(bytes.NewReader(c.Data)), nil)
	if c.Source != "" {
		want = digest(os.Open(c.Source))
	}
	return have != "" && have == want
}

// digest is empty for what cannot be read.
func digest(f io.ReadCloser, err error) string {
	if err != nil {
		return ""
	}
	defer f.Close()
	sum, _ := filesum.Read(f)
	return sum
}
