//go:build linux

package storage

import (
	"errors"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	st "github.com/prole-image/prole-image/internal/node/storage/storagetest"
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/provision/record"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	longhorn    = "/var/lib/longhorn"
	replica     = "/replicas/pvc-1/head.img"
	manifestDir = k3sDir + "/server/manifests"
)

// onDisk is where the data disk has a path. A made-up bind shows no files.
func (n *node) onDisk(path string) string {
	moved, err := Moved(n.Root)
	check(n.t, err)
	return sourceIn(slices.Concat(paths.Binds, moved), path)
}

func (n *node) wantOn(disk, path string) {
	n.t.Helper()
	sys, err := blockdev.Read(n.Root)
	check(n.t, err)
	if got := sys.Follow(path)[0].Name; got != disk {
		n.t.Errorf("%s is on %s, want %s", path, got, disk)
	}
}

func (n *node) wantAbsent(path string) {
	n.t.Helper()
	if !n.mgr.host.absent(path) {
		n.t.Errorf("%s is there", path)
	}
}

// build puts files on the boot disk as a build does, with its record. The arguments are paths and contents in turn.
func (n *node) build(files ...string) {
	tree, built := draft.New(livefs.Tree(n.Root)), record.New()
	for pair := range slices.Chunk(files, 2) {
		c := plan.Write(pair[0], []byte(pair[1]), "")
		c.Mode = 0o640
		check(n.t, built.Apply(tree, c))
	}
	check(n.t, built.Save(tree))
	for _, c := range tree.Changes() {
		check(n.t, livefs.Write(n.Root, c))
	}
}

// settle does what a pass of the node does, and returns how often it stopped the pods.
func (n *node) settle() (stops int, _ error) {
	if _, err := n.mount(); err != nil {
		return 0, err
	}
	err := n.mgr.MovePaths(n.t.Context(), func() error { stops++; return nil })
	return stops, errors.Join(err, n.guard())
}

func (n *node) mustSettle(wantStops int) {
	n.t.Helper()
	stops, err := n.settle()
	check(n.t, err)
	if stops != wantStops {
		n.t.Errorf("the pods were stopped %d times, want %d", stops, wantStops)
	}
}

// releasedPi runs as the first release left it, with a volume on its SD card.
func releasedPi(t *testing.T) *node {
	n := mountedPi(t)
	n.Write(longhorn+replica, "volume")
	return n
}

func TestEveryDirectoryOfDataIsOnTheDataDisk(t *testing.T) {
	t.Parallel()
	n := newPi(t)
	n.AddDisk("sda", st.USB)
	n.Symlink("/srv/real", "/srv/link")
	n.build(settingsDir+"/k3s/config.yaml.d/mine.yaml", "\ufeffkubelet-arg+:\r\n- --root-dir=/srv/kubelet\r\n")
	n.configure(config.Storage{Paths: append(K3sPaths(config.K3sKeys{
		"default-local-storage-path": config.Scalar("/opt/volumes/"), "etcd-snapshot-dir": config.Scalar("backups"),
		"kubelet-arg":        config.List("v=2", "root-dir=/opt/my kubelet"),
		"datastore-endpoint": config.Scalar("sqlite://file:/opt/sql/k3s.db?_journal=WAL&a=/b"),
	}), "/srv/link/db", "/data", "/data/inner", k3sDir+"/storage")})
	n.mustSettle(0)
	dirs := append([]string{
		"/opt/volumes", "/backups", "/opt/my kubelet", "/srv/kubelet", "/srv/link/db", "/data/inner",
		k3sDir + "/storage", "/opt/sql",
	}, paths.VolumeDirs...)
	for _, dir := range dirs {
		n.wantOn("sda", dir)
	}
	n.Unmount("/opt/volumes")
	wantCode(t, n.guard(), reason.MountMissing, "/opt/volumes")

	// A config that drops them hides nothing.
	n.configure(config.Storage{})
	n.reboot()
	n.mustSettle(0)
	for _, dir := range dirs {
		n.wantOn("sda", dir)
	}
}

func TestADropInIsReadHoweverItWasSaved(t *testing.T) {
	t.Parallel()
	const plain = "etcd-snapshot-dir: /backups\n"
	for name, text := range map[string]string{
		"UTF-16":            "\xff\xfe" + strings.Join(strings.Split(plain, ""), "\x00") + "\x00",
		"quoted, with CRLF": "---\r\n\"etcd-snapshot-dir\": '/backups/' # mine\r\n",
		"a key twice":       "debug: true\ndebug: true\n" + plain,
		"beside a map":      "odd: {a: b}\nempty:\n" + plain,
	} {
		if got := K3sPaths(settingsIn([]byte(text))...); !slices.Equal(got, []string{"/backups"}) {
			t.Errorf("%s: got %q", name, got)
		}
	}
}

func TestWhatCannotBeBoundHasToPassTheGuard(t *testing.T) {
	t.Parallel()
	for dir, code := range map[string]reason.Code{
		"/etc/snapshots": reason.DataOnSD, "/var": reason.DataOnSD, "/run/volumes": reason.DataNotDurable,
		"/mnt/ssd/volumes": "", "/mnt/late/volumes": reason.MountMissing,
	} {
		n := mountedPi(t)
		n.Mount("/run", "0:30", "/", "tmpfs tmpfs rw")
		n.AddDisk("sdb", st.USB)
		n.MountDevice("/mnt/ssd", "sdb")
		n.Write("/etc/fstab", "LABEL=late /mnt/late ext4 nofail\n")
		n.configure(config.Storage{Paths: []string{dir}})
		_, err := n.settle()
		wantCode(t, err, code)
		n.wantAbsent(bindOf(dir).Source)

		adopted := Adopted{Manager: n.mgr, DataDir: k3sDir}
		if err := adopted.Guard(); (err == nil) != (code == "") {
			t.Errorf("%s on an adopted machine: %v", dir, err)
		}
	}
}

func TestAnOwnersMountTakesOverOnlyAnEmptyDirectory(t *testing.T) {
	t.Parallel()
	for _, code := range []reason.Code{"", reason.DataInTheWay} {
		n := runningPi(t)
		if code != "" {
			n.Write(n.onDisk(longhorn+replica), "volume")
		}
		n.AddDisk("sdb", st.USB)
		n.mkfs("sdb", "volumes")
		n.configure(config.Storage{Mounts: []config.Mount{{Path: longhorn, Device: "LABEL=volumes"}}})
		_, err := n.settle()
		wantCode(t, err, code)
		if code == "" {
			n.wantOn("sdb", longhorn)
		} else {
			n.wantFile(n.onDisk(longhorn+replica), "volume")
		}
	}
}

func TestWhereRootIsTheDataDiskNothingMoves(t *testing.T) {
	t.Parallel()
	n := newNode(t, "nvme0n1", st.NVMe)
	n.Write(longhorn+replica, "volume")
	n.mustSettle(0)
	n.wantFile(longhorn+replica, "volume")
}

func TestAReleasedNodesVolumesAreMoved(t *testing.T) {
	t.Parallel()
	n := releasedPi(t)
	n.configure(config.Storage{Paths: []string{"/srv/kubelet"}})
	n.Mount("/srv/kubelet/pods/u/volumes/secret", "0:50", "/", "tmpfs tmpfs rw")
	check(t, os.Chmod(n.Path(longhorn+replica), 0o600))

	// Not while an undo may bring back the program that knows no such bind.
	n.Write(paths.TrialDir+"/journal.json", `{"state":"trying","newBinary":true}`)
	n.mustSettle(0)
	n.wantFile(longhorn+replica, "volume")
	n.wantAbsent(paths.MovedDir)
	check(t, os.RemoveAll(n.Path(paths.TrialDir)))

	// What a pod saves as it stops comes along.
	check(t, n.mgr.MovePaths(t.Context(), func() error { n.Write(longhorn+replica, "saved"); return nil }))
	n.wantOn("sda", longhorn)
	n.wantOn("sda", "/srv/kubelet/pods/u/volumes/secret")
	n.wantFile(n.onDisk(longhorn+replica), "saved")
	n.wantAbsent(longhorn + "/replicas")
	if info, err := os.Stat(n.Path(n.onDisk(longhorn + replica))); err != nil || info.Mode() != 0o600 {
		t.Errorf("the copy is %v (%v)", info, err)
	}
	n.mustSettle(0)
}

func TestAMoveThatCannotBeMadeLeavesTheNodeRunning(t *testing.T) {
	t.Parallel()
	for detail, hinder := range map[string]func(*node){
		"process 77 (rsync) has it open": func(n *node) {
			n.Symlink(longhorn+replica, "/proc/77/fd/3")
			n.Write("/proc/77/comm", "rsync\n")
		},
		"storage.mounts must list": func(n *node) { n.Mount(longhorn+"/nas", "0:60", "/", "nfs4 nas:/x rw") },
		"differs": func(n *node) {
			n.Around = func(command string, do func() error) error {
				err := do()
				if strings.HasPrefix(command, "cp") {
					n.Write(arriving+replica, "vo1ume")
				}
				return err
			}
		},
	} {
		n := releasedPi(t)
		hinder(n)
		_, err := n.settle()
		wantCode(t, err, reason.DataNotMoved, detail)
		check(t, n.guard())
		n.wantFile(longhorn+replica, "volume")
		n.wantOn("mmcblk0", longhorn)

		n.Clock = n.Clock.Add(10 * time.Minute)
		if stops, _ := n.settle(); stops > 0 {
			t.Errorf("%s: the pods were stopped again at once", detail)
		}
	}
}

func TestAMoveInterruptedAnywhere(t *testing.T) {
	for moments := 0; ; moments++ {
		n := releasedPi(t)
		n.Write(longhorn+"/longhorn-disk.cfg", "cfg")
		restore := n.cutAt(moments)
		_, _ = n.settle() // what counts is how the next try ends
		where := restore()
		if where == "" {
			t.Logf("cut at %d moments", moments)
			return
		}
		if !n.mgr.host.absent(bindOf(longhorn).Source) && !slices.Contains(n.MountPoints(), longhorn) {
			// The power may have failed halfway through the deletion, so k3s must not start on what is left.
			check(t, os.RemoveAll(n.Path(longhorn+"/replicas")))
			wantCode(t, n.guard(), reason.MountMissing)
		}
		n.mgr = n.newManager()
		if _, err := n.settle(); err != nil {
			t.Fatalf("cut %s: %v", where, err)
		}
		n.wantOn("sda", longhorn)
		n.wantFile(n.onDisk(longhorn+replica), "volume")
		n.wantFile(n.onDisk(longhorn+"/longhorn-disk.cfg"), "cfg")
		n.wantAbsent(n.onDisk(longhorn + "/from-boot-disk-1"))
	}
}

func TestABootDisksDataIsNeverMixedWithTheDisks(t *testing.T) {
	t.Parallel()
	old := runningPi(t)
	old.Write(old.onDisk(longhorn+replica), "the disk's")
	n := newPi(t)
	n.Write(longhorn+replica, "the boot disk's")
	n.Plug("sda", st.USB, old.takeOut())
	n.mustSettle(1)
	n.wantFile(n.onDisk(longhorn+replica), "the disk's")
	n.wantFile(n.onDisk(longhorn+"/from-boot-disk-1"+replica), "the boot disk's")
}

func TestAPulledDiskTakesItsFurtherBindsAlong(t *testing.T) {
	t.Parallel()
	n := runningPi(t)
	disk := n.Pull("sda")
	for _, b := range paths.Binds {
		n.Unmount(b.Target)
	}
	n.Unmount(paths.DataMount)
	n.Plug("sdb", st.USB, disk)
	n.mustRefuse(reason.DataDiskMissing)
	check(t, n.mgr.Release(t.Context()))
	n.mustSettle(0)
	n.wantOn("sdb", longhorn)
}

func TestTheImagesFilesAreThereWhenK3sStarts(t *testing.T) {
	t.Parallel()
	const template, ca = k3sDir + "/agent/etc/containerd/config.toml.tmpl", k3sDir + "/server/tls/server-ca.crt"
	const profile, password = "/var/lib/kubelet/seccomp/audit.json", settingsDir + "/node/password"
	first := newPi(t)
	first.AddDisk("sda", st.USB)
	first.Write(template, "the base's")
	first.Write(k3sDir+"/agent/client-kubelet.key", "another machine's")
	first.build(manifestDir+"/a.yaml", "1", manifestDir+"/dropped.yaml", "1", manifestDir+"/edited.yaml", "1",
		profile, "1", ca, "1", longhorn+"/seed", "1")
	first.mustSettle(1)
	for _, file := range []string{manifestDir + "/a.yaml", profile, ca, longhorn + "/seed"} {
		first.wantFile(first.onDisk(file), "1")
	}
	first.wantFile(first.onDisk(template), "the base's")
	first.wantAbsent(first.onDisk(k3sDir + "/agent/client-kubelet.key"))
	if info, err := os.Stat(first.Path(first.onDisk(profile))); err != nil || info.Mode() != 0o640 {
		t.Errorf("the copy is %v (%v)", info, err)
	}

	// What has been changed through the bind outlasts a reboot.
	first.Write(first.onDisk(manifestDir+"/edited.yaml"), "edited")
	first.Write(first.onDisk(password), "own")
	first.reboot()
	first.mustSettle(0)
	first.wantFile(first.onDisk(manifestDir+"/edited.yaml"), "edited")

	n := newPi(t)
	n.Write(password, "another machine's")
	n.build(manifestDir+"/a.yaml", "2", ca, "2", longhorn+"/seed", "2")
	n.Plug("sda", st.USB, first.takeOut())
	n.mustSettle(0)
	for file, want := range map[string]string{
		manifestDir + "/a.yaml": "2", longhorn + "/seed": "2", manifestDir + "/edited.yaml": "edited",
		ca: "1", password: "own",
	} {
		n.wantFile(n.onDisk(file), want)
	}
	n.wantAbsent(n.onDisk(manifestDir + "/dropped.yaml"))
	n.wantAbsent(n.onDisk(profile))
}

func TestAReplacementDiskGetsTheFilesAsApplied(t *testing.T) {
	t.Parallel()
	const changed, dropped = manifestDir + "/a.yaml", manifestDir + "/dropped.yaml"
	const added, password = settingsDir + "/k3s/config.yaml.d/new.yaml", settingsDir + "/node/password"
	n := newPi(t)
	n.AddDisk("sda", st.USB)
	n.build(changed, "1", dropped, "1")
	n.mustSettle(0)
	for _, file := range []string{changed, added, password} {
		n.Write(n.onDisk(file), "2")
	}
	check(t, os.Remove(n.Path(n.onDisk(dropped))))
	err := UpdateBootDisk(t.Context(), n.mgr.host.Host, []string{"/etc/motd", changed, dropped, added, password})
	if errors.Is(err, syscall.EPERM) {
		labtest.Lacking(t, "the right to mount")
	}
	check(t, err)

	n.takeOut()
	n.AddDisk("sdb", st.USB)
	check(t, n.claim("sdb"))
	n.mustMount()
	n.wantOn("sdb", changed)
	n.wantFile(n.onDisk(changed), "2")
	n.wantFile(n.onDisk(added), "2")
	n.wantAbsent(n.onDisk(dropped))
	n.wantAbsent(password)
}

// The first release had met its disk, and blocked on the file.
func TestAReleasedNodeThatAFileHasBlockedGoesOn(t *testing.T) {
	t.Parallel()
	n := runningPi(t)
	n.reboot()
	n.build(manifestDir+"/a.yaml", "1")
	n.mustSettle(0)
	n.wantFile(n.onDisk(manifestDir+"/a.yaml"), "1")
}

func TestAnOwnersK3sIsNotMountedOver(t *testing.T) {
	t.Parallel()
	n := newNode(t, "sda", st.SATA)
	n.mgr.host.inPlace = true
	n.Write(k3sDir+"/agent/client-kubelet.key", "")
	_, err := n.mount()
	wantCode(t, err, reason.DataInTheWay, "client-kubelet.key")
}

func TestABootDiskThatTakesNoWritesBlocksNoMember(t *testing.T) {
	for _, failure := range []error{syscall.EROFS, syscall.ENOSPC} {
		n := runningPi(t)
		n.Write(n.onDisk(longhorn+replica), "volume")
		n.reboot()
		check(t, os.Remove(n.Path(recordFile)))
		atomicfile.Interrupt = func(path string) error {
			path = strings.TrimPrefix(path, n.Root)
			if blockdev.Within(path, paths.DataMount) || blockdev.Within(path, "/run") {
				return nil
			}
			return failure
		}
		t.Cleanup(func() { atomicfile.Interrupt = nil })
		n.mustSettle(0)
		check(t, n.mgr.RememberCluster("c1"))
		n.wantFile(nodeFile, "pi1")
		n.wantOn("sda", longhorn)

		atomicfile.Interrupt = nil
		check(t, n.mgr.RememberCluster("c1"))
		n.wantAbsent(unsavedRecordFile)
		n.wantRecord(BootRecord{Version: 1, ClusterID: "c1", DataUUID: n.UUID("sda")})
	}
}
