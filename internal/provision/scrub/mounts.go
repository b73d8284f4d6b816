package scrub

import (
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

var (
	forgetful   = finding{"settings with which root would refuse or forget its writes", ""}
	ownDataDisk = finding{"another place for k3s's data", "each node mounts its data disk there"}
)

var bootRules = []rule{
	{
		finding: forgetful, files: "/etc/overlayroot.conf /etc/overlayroot.local.conf",
		holding: overlayroot, edits: []string{overlayroot, `overlayroot="disabled"`},
	},
	{
		finding: finding{"the device to resume from", ""}, files: "/etc/initramfs-tools/conf.d/*",
		holding: resume, edits: []string{resume, "RESUME=none"},
	},
	dropLines(finding{"encrypted disks that the boot would wait for", ""}, "/etc/crypttab", `[^#\s]`),
	{
		finding: finding{"the need for a mount that a machine may not have", ""},
		files:   "/etc/systemd/system/*.target.requires/*.mount /etc/systemd/system/*.target.requires/*.swap",
	},
}

const (
	fstab       = "/etc/fstab"
	overlayroot = indent + `overlayroot=["']?(tmpfs|device|crypt|/dev/|LABEL=|UUID=).*`
	resume      = indent + `RESUME=["']?(/|\w+=).*`
)

// mustLast are directories whose writes a node needs after a reboot.
var mustLast = []string{"/etc/prole", "/usr/local/bin", "/home", paths.BootDiskDir, "/var/lib/rancher", "/etc/rancher"}

var (
	noDevice     = strings.Fields("proc sysfs devpts devtmpfs debugfs tmpfs ramfs hugetlbfs bpf swap")
	plugged      = regexp.MustCompile(`^/dev/([sv]d[a-z]|nvme\d|mmcblk\d)`)
	oneDisk      = regexp.MustCompile(`^((PART)?UUID=|/dev/disk/by-(id|uuid|partuuid)/)`)
	loginOptions = regexp.MustCompile(`(^|,)(pass(word)?|secret|cred(entials)?|secretfile)=|://[^/]*:[^/]*@`)
)

// keyFile matches the file that a line of fstab or crypttab takes its password from.
var keyFile = regexp.MustCompile(`(?m)^[ \t]*[^#\s]\S*[ \t]+\S+[ \t]+` +
	`(?:.*\b(?:cred|credentials|secretfile)=)?(/[^,\s]+)`)

func (s *scrubber) keyFiles() {
	s.eachText(fstab+" /etc/crypttab", func(_, text string) { s.removeKeys(text) })
}

func (s *scrubber) removeKeys(lines string) {
	for _, match := range keyFile.FindAllStringSubmatch(lines, -1) {
		if s.isRegular(match[1]) {
			s.remove(finding{"keys and passwords for mounts", ""}, match[1])
		}
	}
}

// mounts leaves fstab with no line that can stop the boot on another machine.
func (s *scrubber) mounts() {
	s.eachText(fstab, func(file, text string) {
		var edited strings.Builder
		for line := range strings.Lines(text) {
			if fields := strings.Fields(line); len(fields) >= 2 && path.IsAbs(fields[1]) && fields[0][0] != '#' {
				fields = append(fields, []string{"auto", "defaults"}[min(len(fields)-2, 2):]...)
				fixed := s.mount(file, slices.Clone(fields))
				if fixed == nil {
					continue
				}
				if !slices.Equal(fixed, fields) {
					line = strings.Join(fixed, " ") + "\n"
				}
			}
			edited.WriteString(line)
		}
		if edited.String() != text {
			s.rewrite(file, edited.String())
		}
	})
}

// mount returns the fields of an fstab line as they are to be, or nil to have the line removed.
func (s *scrubber) mount(file string, fields []string) []string {
	device, point, kind, options := fields[0], path.Clean(fields[1]), fields[2], strings.Split(fields[3], ",")
	name, same := "", true
	if s.Partition != nil {
		name, same = s.Partition(point, device)
	}
	hides := func(dir string) bool { return paths.Within(dir, point) }
	has := func(option string) bool { return slices.Contains(options, option) }
	switch {
	case name != "" || point == "/":
		s.hasRootLine = s.hasRootLine || point == "/"
		if name != "" && device != "/dev/root" && (!same || byPosition(device)) {
			s.report(renamed(device, name), file)
			fields[0] = name
		}
		if has("ro") && (point == "/" || hides(s.BootDir) || slices.ContainsFunc(mustLast, hides)) {
			s.report(forgetful, file)
			options[slices.Index(options, "ro")] = "rw"
		}
	case slices.Contains([]string{"tmpfs", "ramfs", "overlay"}, kind) && slices.ContainsFunc(mustLast, hides):
		s.report(forgetful, file)
		return nil
	case kind == "cgroup", kind == "tmpfs" && point == "/sys/fs/cgroup":
		s.report(finding{"mounts of cgroup v1", ""}, file)
		return nil
	case loginOptions.MatchString(fields[3]), loginOptions.MatchString(device):
		s.report(finding{"the mount of " + point + ", with its password", "the config has storage.mounts"}, file)
		return nil
	case slices.ContainsFunc(paths.Binds, func(b paths.Bind) bool { return paths.Within(point, b.Target) }):
		s.report(ownDataDisk, file)
		return nil
	case slices.Contains(noDevice, kind):
	case !has("noauto") && slices.Contains([]string{"/usr", "/var", "/var/lib", "/etc"}, point):
		s.refuse(file, point+" on "+device+", outside the image",
			"copy it into the root partition, and remove that line")
	case !slices.Contains(s.Required, point) &&
		(plugged.MatchString(device) || oneDisk.MatchString(device) && slices.ContainsFunc(paths.VolumeDirs, hides)):
		// The first would mount whatever disk a machine has, and the guard would wait for the second.
		s.report(finding{"the mount of " + device + " at " + point, "the config has storage.mounts"}, file)
		return nil
	case !has("nofail") && !has("noauto"):
		// A disk that every machine has, by its label, is still mounted.
		const advice = "it is marked nofail, so machines boot without it"
		s.report(finding{"the need for " + device + " at " + point, advice}, file)
		options = append(options, "nofail")
	}
	fields[3] = strings.Join(options, ",")
	return fields
}

// remountRoot gives root a line in fstab, without which systemd leaves it as the kernel mounted it.
func (s *scrubber) remountRoot() {
	if !s.startsReadOnly || s.hasRootLine || s.Partition == nil {
		return
	}
	text, err := draft.ReadText(s.tree, fstab)
	s.check(err)
	name, _ := s.Partition("/", "")
	s.report(forgetful, fstab)
	s.check(s.tree.Apply(plan.Write(fstab, []byte(name+" / ext4 defaults 0 1\n"+text), why)))
}

// dataLinks takes out the symlinks with which a machine kept k3s's directories on another disk.
func (s *scrubber) dataLinks() {
	for _, bind := range paths.Binds {
		target, notLink := s.tree.ReadLink(draft.Name(bind.Target))
		if notLink == nil {
			if entries, _ := s.tree.ReadDir(draft.Name(bind.Target)); len(entries) > 0 {
				s.refuse(bind.Target, "a symlink to "+target, "move that directory into its place")
			}
			s.remove(ownDataDisk, bind.Target)
		}
	}
}

// byPosition reports whether a device's name depends on the kind of disk, or on the order in which disks appear.
func byPosition(device string) bool {
	return strings.HasPrefix(device, "/dev/") && !strings.HasPrefix(device, "/dev/disk/by-")
}

func renamed(device, name string) finding {
	return finding{"the device name " + device, "it is now " + name + ", which holds on any disk"}
}
