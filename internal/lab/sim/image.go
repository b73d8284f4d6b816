//go:build linux

package sim

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing/fstest"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/lab/sim/fakek3s"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/provision"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Config is what differs between the prole.yaml files of the simulation.
type Config struct {
	// Servers is 1, 3 or 5.
	Servers          int
	Approve, AllowSD bool
	// File and Setting number the versions of an extra file, and of a setting that restarts k3s.
	File, Setting int
	// Agents, if above 4, makes room for so many.
	Agents int
	// OwnSetting is an argument for the kubelet of the machine g alone.
	OwnSetting string
	// KernelArg and Drain number the versions of a setting that reboots, and of one that is in the drain's unit.
	KernelArg, Drain int
	// Live puts the extra file where the running system reads it.
	Live bool
	// Download leaves k3s out of the image.
	Download bool
	// Bad adds a setting at which k3s exits.
	Bad bool
	// Backups has the servers write to /nas.
	Backups bool
	// Window and Zone are the settings under updates.
	Window, Zone string
}

const (
	extraFile  = "/etc/extra"
	badSetting = "no-such-flag=1"
)

// checkSettings is k3s's.
func checkSettings(keys config.K3sKeys) error {
	if slices.Contains(keys["kubelet-arg"].Items, badSetting) {
		return errors.New("kubelet exited: unknown flag: --no-such-flag")
	}
	return nil
}

// names are those of the machines, in the order in which they are added.
var names = func() []string {
	names := strings.Split("abcdefghijklmnopqrstuvw", "")
	for len(names) < 240 {
		names = append(names, fmt.Sprint("x", len(names)))
	}
	return names
}()

// K3sVersion is that of the k3s in every image.
const K3sVersion = "v1.34.1+k3s1"

const (
	recipient = "age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p"
	bootDir   = "/boot/firmware"
	sshKey    = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB"
)

// built is the date of every image, and so the time that a board without a clock begins with.
var built = today.AddDate(0, -1, 0)

// memo keeps the results of a function for all Worlds. They must not be changed.
func memo[K comparable, V any](f func(K) (V, error)) func(K) (V, error) {
	var results sync.Map
	return func(key K) (V, error) {
		result, _ := results.LoadOrStore(key, sync.OnceValues(func() (V, error) { return f(key) }))
		return result.(func() (V, error))()
	}
}

var clusterKey = sync.OnceValues(trust.NewClusterKey)

var parseConfig = memo(func(c Config) (*config.Config, error) {
	join := config.JoinOpen
	if c.Approve {
		join = config.JoinApprove
	}
	setting := fmt.Sprint("max-pods=", 100+c.Setting)
	if c.Bad {
		setting = badSetting
	}
	file := extraFile
	if c.Live {
		file = "/etc/cron.d/extra"
	}
	text := fmt.Sprintf(`version: 1
cluster: sim
servers: %d
join: %s
user: {ssh-keys: [%s]}
storage: {allow-sd: %t}
drain: {timeout: %ds}
files: [{path: %s, content: "%d"}]
k3s: {server: {kubelet-arg: [%s]}, agent: {kubelet-arg: [%[8]s]}}
nodes:
`, c.Servers, join, sshKey, c.AllowSD, 60+c.Drain, file, c.File, setting)
	for _, name := range names[:3+max(c.Agents, 4)] {
		text += fmt.Sprintf("- {match: serial-%s, name: %[1]s}\n", name)
	}
	if c.OwnSetting != "" {
		text = strings.Replace(text, "name: g}", "name: g, k3s: {agent: {kubelet-arg: ["+c.OwnSetting+"]}}}", 1)
	}
	if c.KernelArg > 0 {
		text += fmt.Sprintf("kernel-args: [sim.arg=%d]\n", c.KernelArg)
	}
	if c.Window != "" {
		text += fmt.Sprintf("updates: {window: %q, timezone: %s}\n", c.Window, cmp.Or(c.Zone, "UTC"))
	}
	if c.Backups {
		text = strings.Replace(text, "storage: {", "storage: {mounts: [{path: /nas}], ", 1) +
			"backups: {every: 10m, keep: 3, to: /nas, recipient: " + recipient + "}\n"
	}
	return config.Parse([]byte(text), project.DefaultConfig)
})

// base is the least that the planner takes for a Raspberry Pi's system.
var base = fstest.MapFS{
	"etc/passwd":                {Data: []byte("root:x:0:0:root:/root:/bin/sh\n"), Mode: 0o644},
	"etc/group":                 {Data: []byte("root:x:0:\n"), Mode: 0o644},
	"etc/shadow":                {Data: []byte("root:*:20000:0:99999:7:::\n"), Mode: 0o640},
	"etc/resolv.conf":           {Data: []byte("nameserver 192.0.2.1\n"), Mode: 0o644},
	"boot/firmware/config.txt":  {Data: []byte("arm_64bit=1\n"), Mode: 0o644},
	"boot/firmware/cmdline.txt": {Data: []byte("root=/dev/mmcblk0p2 rootwait\n"), Mode: 0o644},
	"boot/firmware/kernel8.img": {Data: []byte("kernel"), Mode: 0o644},
}

type image struct {
	Config
	role config.Role
}

// planImage returns all the files of an image, by the real planner.
var planImage = memo(func(i image) ([]plan.Change, error) {
	cfg, cfgErr := parseConfig(i.Config)
	key, keyErr := clusterKey()
	board, boardErr := boards.Lookup("rpi4")
	if err := errors.Join(cfgErr, keyErr, boardErr); err != nil {
		return nil, err
	}
	cred, err := key.ImageCredential(i.role, 1)
	if err != nil {
		return nil, err
	}
	spec := provision.Spec{
		Target: provision.Image, Config: cfg, Board: board,
		Node: manifest.Manifest{Role: i.role, Arch: "arm64", Epoch: built, Boot: manifest.Boot{Dir: bootDir}},
		Payload: []plan.Change{
			{Op: plan.OpWrite, Path: paths.NodeBinary, Data: []byte("the node's program"), Mode: 0o755},
			plan.WriteSecret(paths.Credential, cred.PEM(), ""),
		},
	}
	if i.Download {
		spec.Node.K3s.AtBoot = true
	} else {
		k3s := plan.Change{Op: plan.OpWrite, Path: paths.K3sBinary, Data: fakek3s.Binary(K3sVersion), Mode: 0o755}
		spec.Payload = append(spec.Payload, k3s)
	}
	result, err := provision.Plan(base, spec)
	var files []plan.Change
	for name, file := range base {
		files = append(files, plan.Change{Op: plan.OpWrite, Path: "/" + name, Data: file.Data, Mode: file.Mode})
	}
	return append(files, result.Changes...), err
})

// flash writes an image into root, with what the kernel shows of the board.
func flash(root string, i image, serial string) error {
	files, err := planImage(i)
	if err != nil {
		return err
	}
	for _, c := range slices.Concat(files, []plan.Change{
		plan.Write("/proc/device-tree/serial-number", []byte(serial), ""),
		plan.Write("/proc/sys/kernel/osrelease", []byte("6.12.0+rpt-rpi-v8"), ""),
		plan.Write("/sys/fs/cgroup/cgroup.controllers", []byte("cpuset cpu memory"), ""),
		{Op: plan.OpMkdir, Path: "/sys/class/net", Mode: 0o755},
		{Op: plan.OpMkdir, Path: paths.DataMount, Mode: 0o755},
	}) {
		if err := put(root, c); err != nil {
			return err
		}
	}
	if i.Download {
		return nil
	}
	return os.Chtimes(root+paths.K3sBinary, built, built)
}

// put makes a change without the syncs and the owners of livefs.Write.
func put(root string, c plan.Change) error {
	path := root + c.Path
	if c.Op == plan.OpRemove {
		return os.RemoveAll(path)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	switch c.Op {
	case plan.OpMkdir:
		return os.MkdirAll(path, c.Mode)
	case plan.OpSymlink:
		return os.Symlink(c.Target, path)
	}
	return os.WriteFile(path, c.Data, c.Mode)
}
