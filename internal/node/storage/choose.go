//go:build linux

package storage

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	// settleTime is how long the set of disks must stay the same before a new
	// boot disk takes any, so that the node's own disk does not lose by being slow.
	settleTime = 10 * time.Second
	// spinUpTime replaces it while the kernel is waiting for a disk to get ready.
	spinUpTime = 2 * time.Minute
)

type chooser struct {
	host      *machine
	guard     guard
	prober    *prober
	formatter formatter
	// disks describes the set of disks that has been there since then.
	disks string
	since time.Time
	// changed is true once the set is another than at the first look.
	changed bool
	// notOurs has, by name, the state in which each volume was found to hold no node of this cluster.
	notOurs map[string]string
}

// Settling is the error of a Mount that may succeed when Left has passed.
type Settling struct{ Left time.Duration }

func (s Settling) Error() string { return s.Unwrap().Error() }

func (Settling) Unwrap() error {
	return reason.DataDiskSettling.Errorf("This node's old data disk, if it has one, may still appear.")
}

// choose returns the filesystem that is to hold the data, after making it if
// that is allowed. It returns nil where that is the root filesystem.
func (c *chooser) choose(ctx context.Context, sys *blockdev.System, saved BootRecord) (*volume, error) {
	if saved.OnRoot {
		return nil, nil
	}
	disks, err := c.prober.survey(ctx, sys)
	if err != nil {
		return nil, err
	}
	if saved.Format != nil {
		v, err := c.formatter.resume(ctx, sys, disks, *saved.Format)
		if v != nil || err != nil {
			return v, err
		}
	}
	var v *volume
	switch spec := c.host.cfg.Data; {
	case saved.DataUUID != "":
		v, err = latest(disks, findData(sys, disks, "UUID="+saved.DataUUID), "this node's UUID", missing(saved))
	case spec != config.DataAuto:
		unsettled := c.settle(sys, disks)
		var found []volume
		if found, err = c.usedByName(ctx, sys, disks); err != nil {
			return nil, err
		} else if len(found) == 0 {
			found = c.host.findNamed(sys, disks, spec)
		}
		v, err = latest(disks, found, spec,
			reason.DataDiskMissing.Errorf("Waiting for %s, which storage.data names.", spec))
		err = cmp.Or(err, unsettled)
	default:
		v, err = c.chooseForNewNode(ctx, sys, disks)
	}
	if v == nil || err != nil {
		return nil, err
	}
	return v, c.host.finishMove(ctx, disks, v)
}

// usedByName returns the disks of NamedData that a node of this cluster has used.
// A machine that was flashed without its name gets that back from such a disk.
func (c *chooser) usedByName(ctx context.Context, sys *blockdev.System, disks []disk) (used []volume, _ error) {
	for _, spec := range c.host.cfg.NamedData {
		for _, v := range c.host.findNamed(sys, disks, spec) {
			if ours, err := c.isOurs(ctx, sys, v); err != nil {
				return nil, err
			} else if ours {
				used = append(used, v)
			}
		}
	}
	return used, nil
}

func (c *chooser) isOurs(ctx context.Context, sys *blockdev.System, v volume) (bool, error) {
	if _, fit := dataFilesystems[v.fsType]; !fit {
		return false, nil
	}
	if points := sys.MountPointsOf(v.Device); len(points) > 0 {
		return slices.Contains(points, paths.DataMount), nil
	}
	state := c.host.stateOf(v)
	if c.notOurs[v.Name] == state {
		return false, nil
	}
	marked, err := c.host.peek(ctx, v)
	if marked || err != nil && !reason.Is(err, reason.DataDiskForeign) {
		return marked, err
	}
	c.notOurs[v.Name] = state
	return false, nil
}

// only returns the one volume found, and never picks among several.
func only(found []volume, mark string, none error) (*volume, error) {
	switch len(found) {
	case 0:
		return nil, none
	case 1:
		return &found[0], nil
	}
	return nil, reason.DataDiskChoice.Errorf("%s each have %s; unplug all but one.", volumeNames(found), mark)
}

func (c *chooser) chooseForNewNode(ctx context.Context, sys *blockdev.System, disks []disk) (*volume, error) {
	unsettled := c.settle(sys, disks)
	if _, mounted := sys.MountedAt(paths.DataMount); !mounted {
		if _, err := os.Stat(c.host.path(paths.DataMarker)); err == nil {
			return nil, nil // root was chosen, and the power failed before that was noted
		}
	}
	named, err := c.usedByName(ctx, sys, disks)
	if err != nil {
		return nil, err
	}
	ours := slices.Concat(find(sys, disks, "LABEL="+c.host.label()), volumesWhere(disks, isMoved), named)
	if len(ours) > 0 {
		v, err := latest(disks, ours, "a node of this cluster on them", missing(BootRecord{}))
		return v, cmp.Or(err, unsettled)
	}
	for _, d := range disks {
		if d.IsDisk() && d.unreadable != nil {
			return nil, reason.DataDiskUnusable.Errorf("%s cannot be read, and may be this node's data disk: %v.",
				d.Name, d.unreadable)
		}
	}
	root := sys.Follow(paths.BootDiskDir)
	rootRefused := c.guard.checkMedia(sys, "The root filesystem", root)
	if rootRefused == nil && (c.host.inPlace || !isOn(root, blockdev.SD, blockdev.Removable)) {
		return nil, unsettled
	}

	c.prober.inspect(ctx, sys, disks, true)
	candidates := slices.DeleteFunc(slices.Clone(disks), func(d disk) bool {
		return !d.IsDisk() || c.guard.refusalOf(sys, d) != "" || isStick(sys, d) && !c.host.cfg.AllowSD
	})
	blank := bestBlank(sys, candidates)
	switch {
	case len(blank) == 0 && rootRefused == nil:
		return nil, unsettled
	case len(blank) == 1 && c.host.inPlace:
	case len(blank) == 1 && unsettled != nil:
		return nil, unsettled
	case len(blank) == 1:
		c.prober.inspect(ctx, sys, blank, false)
		if !blank[0].blank {
			return nil, reason.DataDiskSettling.Errorf("%s has just changed.", blank[0].Name)
		}
		return c.formatter.format(ctx, blank[0], false)
	case len(candidates) == 0:
		return nil, c.noCandidate(sys, disks, rootRefused)
	case len(candidates) == 1 && paths.DataLabel.MatchString(candidates[0].label):
		return nil, reason.DataDiskForeign.Errorf("The only disk is %s.", describe(c.host, candidates))
	case len(candidates) == 1:
		return nil, reason.DataDiskChoice.Errorf("The only disk is %s.", describe(c.host, candidates))
	}
	return nil, reason.DataDiskChoice.Errorf("The disks are %s.", describe(c.host, candidates))
}

// bestBlank returns the blank disks, less the sticks if there is any other.
func bestBlank(sys *blockdev.System, disks []disk) []disk {
	blank := slices.DeleteFunc(slices.Clone(disks), func(d disk) bool { return !d.blank })
	if others := slices.DeleteFunc(slices.Clone(blank), func(d disk) bool { return isStick(sys, d) }); len(others) > 0 {
		return others
	}
	return blank
}

// isStick also covers an SD card that is not the boot disk.
func isStick(sys *blockdev.System, d disk) bool {
	return isOn(sys.FollowDevice(d.Device), blockdev.SD, blockdev.Removable)
}

// noCandidate explains a disk that was plugged in to no avail, or else why root will not do.
func (c *chooser) noCandidate(sys *blockdev.System, disks []disk, rootRefused error) error {
	root := reason.Of(rootRefused)
	for _, d := range disks {
		if d.IsDisk() && c.guard.refusalOf(sys, d) == "" {
			return reason.DataOnRemovable.Errorf("%s is removable USB media. %s",
				describe(c.host, []disk{d}), root.Detail)
		}
	}
	return root.Code.Errorf("%s There is no other disk to use.", root.Detail)
}

// settle notes the set of disks, and returns an error until it has stayed the same for long enough.
func (c *chooser) settle(sys *blockdev.System, disks []disk) error {
	wait := settleTime
	if sys.SpinningUp() {
		wait = spinUpTime
	}
	set := wait.String()
	for _, d := range disks {
		set += " " + d.fingerprint()
	}
	// Sub uses the monotonic readings, so setting the clock does not cut the wait short.
	now := c.host.Now()
	if set != c.disks || now.Before(c.since) {
		c.disks, c.since, c.changed = set, now, c.disks != ""
	}
	left := wait - now.Sub(c.since)
	// The disks have mostly been there for a while when the node's program starts.
	if left > 0 && wait == settleTime && !c.changed {
		left = min(left, wait-sys.QuietFor())
	}
	if left <= 0 {
		return nil
	}
	return Settling{left}
}

// refusalOf says why d may not be formatted whatever it holds, or returns "".
func (g guard) refusalOf(sys *blockdev.System, d disk) string {
	switch why := inUse(sys, d); {
	case why != "":
		return why
	case d.ReadOnly():
		return "it is read-only"
	case d.size < smallestDisk:
		return "it is too small"
	case d.unreadable != nil:
		return "it cannot be read"
	}
	for _, required := range g.host.cfg.Mounts {
		if d.has(sys, required.Device) {
			return "storage.mounts names it for " + required.Path
		}
	}
	err := g.checkMedia(sys, "its data", sys.FollowDevice(d.Device))
	if err != nil && !reason.Is(err, reason.DataOnRemovable) {
		return strings.TrimSuffix(reason.Of(err).Detail, ".")
	}
	return ""
}

// inUse says how d is in use, or returns "".
func inUse(sys *blockdev.System, d disk) string {
	isThis := func(leaf blockdev.Leaf) bool { return leaf.Name == d.Name }
	if slices.ContainsFunc(sys.Follow("/"), isThis) {
		return "it holds the running system"
	}
	for _, v := range d.volumes() {
		if points := sys.MountPointsOf(v.Device); len(points) > 0 {
			return fmt.Sprintf("%s is mounted at %s", v.Name, points[0])
		}
		if holders := v.Holders(); len(holders) > 0 {
			return fmt.Sprintf("%s is part of %s", v.Name, holders[0])
		}
	}
	swaps, err := sys.Swaps()
	switch {
	case err != nil:
		return err.Error()
	case slices.ContainsFunc(swaps, func(s blockdev.Swap) bool { return slices.ContainsFunc(s.Leaves, isThis) }):
		return "it is in use as swap"
	}
	return ""
}
