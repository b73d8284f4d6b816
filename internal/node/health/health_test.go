//go:build linux

package health

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/api"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/storage/storagetest"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// machine is a PC that has booted from sda an hour ago.
type machine struct {
	*nodetest.Machine
	disks *storagetest.Machine
	t     *testing.T
	now   api.Snapshot
}

func newMachine(t *testing.T, bus storagetest.Bus) *machine {
	disks := storagetest.New(t, "sda", bus)
	m := &machine{Machine: nodetest.At(t, disks.Root), disks: disks, t: t}
	m.Put("/dev/kmsg", "")
	m.Put("/proc/uptime", "3600.25 7000.00")
	return m
}

func (m *machine) kernelLog() *kernelLog {
	log := &kernelLog{host: m.Host}
	m.t.Cleanup(log.close)
	return log
}

func (m *machine) logs(lines ...string) {
	file := nodetest.Must(os.OpenFile(m.Path("/dev/kmsg"), os.O_WRONLY|os.O_APPEND, 0))
	defer file.Close()
	for _, line := range lines {
		fmt.Fprintf(file, "3,1,600000000,-;%s\n SUBSYSTEM=any\n", line)
	}
}

// want takes a part of each finding, written as "code: message" or "code? message".
func want(t *testing.T, found findings, parts ...string) {
	t.Helper()
	var got []string
	for _, f := range found {
		mark := map[bool]string{false: ":", true: "?"}[f.Unknown]
		got = append(got, string(f.Code)+mark+strings.TrimPrefix(" "+f.Message, " "+f.Code.Reason().Sentence))
	}
	if !slices.EqualFunc(got, parts, strings.Contains) {
		t.Errorf("found %q, want %q", got, parts)
	}
}

func (m *machine) want(check func(context.Context, *api.Snapshot) findings, parts ...string) {
	m.t.Helper()
	want(m.t, check(m.t.Context(), &m.now), parts...)
}

func TestADipIsSeenAfterItIsOver(t *testing.T) {
	m := newMachine(t, storagetest.SATA)
	m.Time = time.Date(2027, 1, 2, 12, 0, 0, 0, time.UTC)
	check := power{m.Host, m.kernelLog()}.check
	m.want(check)
	m.Put("/proc/device-tree/model", "Raspberry Pi 4 Model B Rev 1.4\x00")
	m.want(check, "under-voltage? The sensor")
	m.Put("/sys/class/hwmon/hwmon1/name", "rpi_volt\n")
	m.Put("/sys/class/hwmon/hwmon1/in0_lcrit_alarm", "1\n")
	m.want(check, "under-voltage: It is low now")
	m.Put("/sys/class/hwmon/hwmon1/in0_lcrit_alarm", "0\n")
	m.want(check)

	m.logs("hwmon hwmon1: Undervoltage detected!", "hwmon hwmon1: Voltage normalised",
		"Under-voltage detected! (0x00050005)")
	m.want(check, "under-voltage: It has dipped 2 times, last at 2027-01-02 12:00 UTC")
	// A program that starts later goes by the records' own times.
	m.want(power{m.Host, m.kernelLog()}.check, "last at 2027-01-02 11:09 UTC")
	m.Time = m.Time.Add(remembered + time.Second)
	m.want(check)

	if err := os.Remove(m.Path("/dev/kmsg")); err != nil {
		t.Fatal(err)
	}
	m.want(power{m.Host, m.kernelLog()}.check, "under-voltage? Dips are not seen")
}

func TestHeatGoesByTheProcessorsLimit(t *testing.T) {
	m := newMachine(t, storagetest.SATA)
	check := (&heat{host: m.Host}).check
	const zone = "/sys/class/thermal/thermal_zone0/"
	m.Put("/sys/class/thermal/thermal_zone1/type", "iwlwifi_1")
	m.want(check)
	for file, text := range map[string]string{
		"type": "x86_pkg_temp", "temp": "85000",
		"trip_point_0_type": "active", "trip_point_0_temp": "75000",
		"trip_point_1_type": "passive", "trip_point_1_temp": "-274000",
		"trip_point_2_type": "passive", "trip_point_2_temp": "90000",
	} {
		m.Put(zone+file, text)
	}
	m.want(check)
	m.Put(zone+"temp", "91000")
	m.want(check, "too-hot: x86_pkg_temp has reached 91 °C, and its limit is 90 °C")
	m.Put(zone+"temp", "88000")
	m.want(check, "has reached 91 °C")
	m.Put(zone+"temp", "84000")
	m.want(check)
	m.Put("/proc/device-tree/model", "Raspberry Pi 5 Model B")
	m.want(check, "its limit is 80 °C")
	m.Put(zone+"temp", "")
	m.want(check, "too-hot? The sensor")
}

func TestRoomIsReportedOnceForAFilesystem(t *testing.T) {
	m := newMachine(t, storagetest.SATA)
	fs := unix.Statfs_t{Fsid: unix.Fsid{Val: [2]int32{1}}, Blocks: 1000, Bavail: 110}
	var failure error
	m.Statfs = func(_ string, to *unix.Statfs_t) error { *to = fs; return failure }
	m.now.DataDir = "/data"
	check := (&room{host: m.Host, paths: ownPaths}).check
	m.want(check)
	fs.Bavail, fs.Files, fs.Ffree = 90, 100, 2
	m.want(check, "low-space: The one that holds / is at 91%", "low-inodes: The one that holds / is at 98%")
	fs.Bavail, fs.Ffree = 110, 50
	m.want(check, "is at 89%")
	fs.Bavail = 200
	m.want(check)
	failure = unix.EIO
	m.want(check, "low-space? Cannot read the room at /:", "at /data:")
}

func TestOnlyFaultsOfDisksInUseCount(t *testing.T) {
	m := newMachine(t, storagetest.USB)
	m.disks.AddDisk("sdb", storagetest.USB)
	check := (&faults{host: m.Host, log: m.kernelLog()}).check
	m.logs("usb 2-0: USB disconnect, device number 2", "usb 2-4: reset high-speed USB device number 4 using xhci_hcd",
		"I/O error, dev sdb, sector 8 op 0x0:(READ) flags 0x0 phys_seg 1 prio class 2",
		"critical target error, dev sda, sector 8 op 0x3:(DISCARD) flags 0x0 phys_seg 1 prio class 2")
	m.want(check)

	m.Time = m.Time.Add(time.Minute)
	m.logs("usb 2-0: USB disconnect, device number 3", "usb 2-0: reset SuperSpeed USB device number 5 using xhci_hcd",
		"blk_update_request: critical medium error, dev sda, sector 9 op 0x0:(READ) flags 0x0 phys_seg 1 prio class 0")
	m.Put("/sys/fs/ext4/sda2/errors_count", "3\n")
	m.want(check, "disk-errors: sda (Acme Disk) has had an I/O error once", "was reset at port 2-0 once",
		"usb-resets: sda (Acme Disk) was disconnected", "The filesystem on sda2 has recorded errors, 3 since")

	m.disks.Mount("/srv", m.disks.Number("sdb"), "/", "ext4 /dev/sdb rw")
	m.now.Mounts = []config.Mount{{Path: "/srv"}}
	m.want(check, "sda", "sda", "sda", "disk-errors: sdb", "usb-resets: sdb", "sda2")
}

func TestNoDriveIsAskedThroughUSB(t *testing.T) {
	m := newMachine(t, storagetest.USB)
	for name, bus := range map[string]storagetest.Bus{
		"sdb": storagetest.SATA, "nvme0n1": storagetest.NVMe, "mmcblk1": storagetest.EMMC,
	} {
		m.disks.AddDisk(name, bus)
		m.disks.Mount("/"+name, m.disks.Number(name), "/", "ext4 /dev/"+name+" rw")
		m.now.Mounts = append(m.now.Mounts, config.Mount{Path: "/" + name})
	}
	m.disks.Set("mmcblk1", "device/life_time", "0x0b 0x01")
	var asked []string
	check := (&wear{host: m.Host, ask: func(path string, nvme bool) (string, error) {
		asked = append(asked, strings.TrimPrefix(path, m.Root))
		if nvme {
			return nvmeFault(&page{5: 93}), nil
		}
		return askDrive(path, nvme) // it is a plain file
	}}).check
	for range 3 {
		m.Time = m.Time.Add(20 * time.Minute)
		m.want(check, "disk-worn: mmcblk1 (AJTD4R) has used 100%", "nvme0n1 (Acme NVMe) has used 93%",
			"disk-worn? Cannot ask sdb")
	}
	if !slices.Equal(asked, []string{"/dev/nvme0n1", "/dev/sdb", "/dev/sdb"}) {
		t.Errorf("asked %q", asked)
	}
}

func TestWhatDrivesSay(t *testing.T) {
	ata := func(id, value, threshold byte) string {
		return ataFault(&page{2: 9, 5: 99, 14: id, 17: value}, &page{2: 9, 14: id, 15: threshold})
	}
	for i, c := range [][2]string{
		{nvmeFault(&page{0: 2, 5: 89}), ""}, {nvmeFault(&page{0: 1}), fewSpares},
		{nvmeFault(&page{0: 8}), "has made itself read-only"},
		{emmcFault("0x09 0x01", "0x01"), ""}, {emmcFault("", ""), ""}, {emmcFault("0x01 0x01", "0x02"), fewSpares},
		{ata(5, 100, 10), ""}, {ata(194, 30, 45), ""}, {ata(177, 0, 0), ""}, {ata(177, 7, 0), usedUp(93)},
		{ata(5, 10, 10), "has failed its maker's threshold for the SMART attribute 5"},
	} {
		if c[0] != c[1] {
			t.Errorf("case %d gives %q, want %q", i, c[0], c[1])
		}
	}
	var c nvmeCommand
	layout := [...]uintptr{unsafe.Sizeof(c), unsafe.Offsetof(c.address), unsafe.Offsetof(c.length),
		unsafe.Offsetof(c.word10)}
	if layout != [...]uintptr{72, 24, 36, 40} {
		t.Errorf("an NVMe command has the size and offsets %d, which are not the kernel's", layout)
	}
}

func TestADiskIsJudgedByEtcdsRecentSyncs(t *testing.T) {
	m := newMachine(t, storagetest.SATA)
	m.now.Admit = &admit.Server{Settings: protocol.Settings{Servers: 3}}
	total := k3s.Syncs{All: 5000, Over16ms: 5000, Over128ms: 5000}
	var failure error
	check := (&syncs{host: m.Host, read: func(context.Context) (k3s.Syncs, error) { return total, failure }}).check
	run := func(minutes int, over16ms, over128ms int64) (found findings) {
		for range minutes {
			m.Time = m.Time.Add(time.Minute)
			total.All += 200
			total.Over16ms += over16ms
			total.Over128ms += over128ms
			found = check(t.Context(), &m.now)
		}
		return found
	}
	want(t, run(20, 10, 1))
	want(t, run(5, 200, 0), "disk-slow: More than 10% of its syncs take over 16 ms")
	want(t, run(16, 5, 5), "disk-slow: More than 1% of its syncs take over 128 ms")
	want(t, run(16, 0, 0))
	total = k3s.Syncs{}
	want(t, run(6, 100, 0), "disk-slow:")
	failure = errors.New("read")
	m.want(check, "disk-slow?")
}

func TestQuorumAndBackups(t *testing.T) {
	for _, c := range []struct {
		servers, up, down, left int
		want                    []string
	}{
		{1, 0, 0, 0, nil}, {2, 2, 0, 0, nil}, {3, 3, 0, 1, nil}, {5, 5, 0, 2, nil},
		{3, 2, 0, 0, []string{"With 2 of 3 servers up, it can lose 0 more."}},
		{5, 4, 1, 1, []string{"With 4 of 5 servers up, it can lose 1 more. Down: x."}},
	} {
		voters := append(slices.Repeat([]election.Voter{{Up: true}}, c.up),
			slices.Repeat([]election.Voter{{Name: "x"}}, c.down)...)
		left, found := checkQuorum(voters, c.servers)
		if want(t, found, c.want...); left != c.left {
			t.Errorf("%+v: %d failures are left", c, left)
		}
	}
	now := time.Now()
	want(t, backupRecord{}.findings(now))
	want(t, backupRecord{Since: now.Add(-6 * day)}.findings(now))
	want(t, backupRecord{Since: now.Add(-8 * day)}.findings(now), "backup-old: None")
	want(t, backupRecord{Since: now.Add(-99 * day), Last: now.Add(-29 * day)}.findings(now))
	want(t, backupRecord{Last: now.Add(-31 * day)}.findings(now), "backup-old: The last was")
	want(t, backupRecord{Last: now.Add(99 * day)}.findings(now), "in the future")
}

func TestABlockedReadingIsUnknownAndHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk, runs := make(chan struct{}), new(atomic.Int32)
		m := &Monitor{snapshot: func() *api.Snapshot { return &api.Snapshot{} }, checks: []*check{
			{code: reason.DiskWorn, run: func(context.Context, *api.Snapshot) findings {
				runs.Add(1)
				<-disk
				return nil
			}},
			{code: reason.TooHot, run: func(context.Context, *api.Snapshot) findings {
				return findings{protocol.Wrong(reason.TooHot, "Very.")}
			}},
		}}
		began := time.Now()
		for range 3 {
			want(t, m.look(t.Context(), true), "disk-worn? The reading does not end", "too-hot: Very.")
		}
		if took := time.Since(began); runs.Load() != 1 || took != checkTimeout {
			t.Errorf("three looks took %v, and began the reading %d times", took, runs.Load())
		}
		close(disk)
		synctest.Wait()
		want(t, m.look(t.Context(), true), "too-hot")
	})
}

func TestConditionsChangeOnlyWithTheFindings(t *testing.T) {
	node := &corev1.Node{Status: corev1.NodeStatus{Conditions: []corev1.NodeCondition{
		{Type: corev1.NodeReady, Status: "True"}, {Type: "ProletariatUp", Status: "True", Reason: "Theirs"},
	}}}
	step := func(wanted string, found ...protocol.Finding) {
		t.Helper()
		var got []string
		for _, c := range changes(node, found, metav1.Now()) {
			got = append(got, fmt.Sprint(c.Type, "=", c.Status))
			same := func(old corev1.NodeCondition) bool { return old.Type == c.Type }
			node.Status.Conditions = append(slices.DeleteFunc(node.Status.Conditions, same), c)
		}
		if strings.Join(got, " ") != wanted {
			t.Errorf("the changes are %q, want %q", got, wanted)
		}
	}
	hot, unread := protocol.Wrong(reason.TooHot, "Very."), protocol.Unknown(reason.TooHot, "No sensor.")
	step("ProleProblem=False")
	step("")
	step("ProleProblem=Unknown ProleTooHot=Unknown", unread)
	step("ProleProblem=True ProleTooHot=True", unread, hot)
	step("", unread, hot)
	step("ProleTooHot=True", hot)
	step("ProleProblem=False ProleTooHot=False")
	step("")
}

func TestWhatNobodyHasAskedForRaisesNoAlarm(t *testing.T) {
	f := protocol.Unknown(reason.UpdatesPending, "There are no lists.")
	for unasked, status := range map[bool]corev1.ConditionStatus{true: "False", false: "Unknown"} {
		f.Unasked = unasked
		all := wanted("a", findings{f})
		if all[summary].Status != status || all["ProleUpdatesPending"].Status != corev1.ConditionUnknown {
			t.Errorf("with unasked %v, the conditions are %v", unasked, all)
		}
	}
}
