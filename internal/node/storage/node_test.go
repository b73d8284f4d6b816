//go:build linux

package storage

import (
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/node/storage/storagetest"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	ourKey   = "SHA256:ours"
	theirKey = "SHA256:theirs"
	nodeFile = paths.NodeDir + "/name"
)

// node is a made-up machine with a Manager.
type node struct {
	*storagetest.Machine
	t   *testing.T
	cfg config.Storage
	key string
	mgr *Manager
}

// newPi returns a machine with a freshly flashed SD card.
func newPi(t *testing.T) *node { return newNode(t, "mmcblk0", storagetest.SD) }

func newNode(t *testing.T, rootDisk string, bus storagetest.Bus) *node {
	n := &node{Machine: storagetest.New(t, rootDisk, bus), t: t, key: ourKey}
	n.mgr = n.newManager()
	return n
}

// runningPi returns a machine whose data disk sda is in use, and holds nodeFile.
func runningPi(t *testing.T) *node {
	n := newPi(t)
	n.AddDisk("sda", storagetest.USB)
	n.mustMount()
	n.Write(nodeFile, "pi1")
	return n
}

func (n *node) newManager() *Manager {
	return New(Host{Root: n.Root, Run: n.Run, StartUnit: n.StartUnit, StopUnit: n.StopUnit, Now: n.Now}, n.cfg, n.key)
}

func (n *node) configure(cfg config.Storage) {
	n.cfg = cfg
	n.mgr = n.newManager()
}

func (n *node) reboot() {
	n.Reboot()
	n.mgr = n.newManager()
}

// takeOut powers the machine off and removes sda.
func (n *node) takeOut() storagetest.Unplugged {
	n.reboot()
	return n.Pull("sda")
}

// mount calls Mount, and once more if it has to wait for disks to settle.
func (n *node) mount() (string, error) {
	data, err := n.mgr.Mount(n.t.Context())
	if reason.Is(err, reason.DataDiskSettling) {
		n.Clock = n.Clock.Add(settleTime)
		return n.mgr.Mount(n.t.Context())
	}
	return data, err
}

func (n *node) mustMount() string {
	n.t.Helper()
	data, err := n.mount()
	check(n.t, err)
	check(n.t, n.guard())
	return data
}

// mustRefuse checks that Mount blocks, twice alike, that the guard does too, and that no disk was written to.
func (n *node) mustRefuse(code reason.Code, details ...string) {
	n.t.Helper()
	before := n.snapshot("/dev")
	_, err := n.mount()
	wantCode(n.t, err, code, details...)
	if _, again := n.mount(); again == nil || again.Error() != err.Error() {
		n.t.Errorf("the refusal changed from %q to %q", err, again)
	}
	if n.guard() == nil {
		n.t.Error("the guard passed")
	}
	if after := n.snapshot("/dev"); after != before {
		n.t.Errorf("a disk was written to; commands: %q", n.Commands)
	}
}

// guard runs as a fresh process would, with no means to run anything.
func (n *node) guard() error { return New(Host{Root: n.Root}, n.cfg, n.key).Guard() }

func (n *node) dev(name string) string { return n.Path("/dev/" + name) }

// mkfs makes a filesystem with one file on it.
func (n *node) mkfs(name, label string, size ...string) {
	tree := n.t.TempDir()
	check(n.t, os.WriteFile(tree+"/a.jpg", make([]byte, 1500), 0o644))
	n.Tool("mkfs.ext4",
		append([]string{"-q", "-F", "-E", "nodiscard", "-d", tree, "-L", label, n.dev(name)}, size...)...)
}

// poke writes to sda.
func (n *node) poke(offset int64, data []byte) { n.pokeDisk("sda", offset, data) }

func (n *node) pokeDisk(name string, offset int64, data []byte) {
	f, err := os.OpenFile(n.dev(name), os.O_WRONLY, 0)
	check(n.t, err)
	defer f.Close()
	_, err = f.WriteAt(data, offset)
	check(n.t, err)
}

func (n *node) checksum(name string) uint32 {
	f, err := os.Open(n.dev(name))
	check(n.t, err)
	defer f.Close()
	sum := crc32.NewIEEE()
	_, err = io.Copy(sum, f)
	check(n.t, err)
	return sum.Sum32()
}

// snapshot describes a tree, so that any write to it shows.
func (n *node) snapshot(dir string) string {
	var s strings.Builder
	check(n.t, filepath.Walk(n.Path(dir), func(path string, info fs.FileInfo, err error) error {
		if err == nil {
			fmt.Fprintln(&s, path, info.Mode(), info.Size(), info.ModTime().UnixNano())
		}
		return err
	}))
	return s.String()
}

func (n *node) ran(prefix string) int {
	other := func(c string) bool { return !strings.HasPrefix(c, prefix) }
	return len(slices.DeleteFunc(slices.Clone(n.Commands), other))
}

func (n *node) wantFile(path, content string) {
	n.t.Helper()
	if got, err := os.ReadFile(n.Path(path)); err != nil || string(got) != content {
		n.t.Errorf("%s holds %q (%v), want %q", path, got, err, content)
	}
}

func (n *node) wantRecord(want BootRecord) {
	n.t.Helper()
	if got, err := n.mgr.BootRecord(); err != nil || got != want {
		n.t.Errorf("the boot disk holds %+v (%v), want %+v", got, err, want)
	}
}

func (n *node) listed(name string) protocol.Disk {
	n.t.Helper()
	disks, err := n.mgr.Disks(n.t.Context())
	check(n.t, err)
	i := slices.IndexFunc(disks, func(d protocol.Disk) bool { return d.Name == name })
	if i < 0 {
		n.t.Fatalf("%s is not among %+v", name, disks)
	}
	return disks[i]
}

func (n *node) claim(name string) error {
	return n.mgr.Claim(n.t.Context(), name, n.listed(name).Fingerprint)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantCode checks an error's code and detail. The empty code stands for no error.
func wantCode(t *testing.T, err error, code reason.Code, details ...string) {
	t.Helper()
	if code == "" {
		check(t, err)
		return
	}
	if !reason.Is(err, code) {
		t.Fatalf("got %v, want %s", err, code)
	}
	for _, detail := range details {
		if !strings.Contains(reason.Of(err).Detail, detail) {
			t.Errorf("%q does not say %q", reason.Of(err).Detail, detail)
		}
	}
}
