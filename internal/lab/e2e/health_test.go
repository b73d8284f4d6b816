//go:build linux && e2e

package e2e

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// awaitFindings waits until `health` has just these, each as "node code", and exits accordingly.
func awaitFindings(s *scenario.Scene, want ...string) (report operator.HealthReport) {
	s.T.Helper()
	slices.Sort(want)
	s.Await(fmt.Sprintf("health finds %q", want), func() error {
		out, failure := s.CLI("health", "--json")
		report = operator.HealthReport{}
		if err := json.Unmarshal([]byte(out), &report); err != nil {
			return errors.Join(err, failure)
		}
		var got []string
		for _, f := range report.Findings {
			switch {
			case f.Unknown:
				got = append(got, fmt.Sprintf("%s %s?", f.Node, f.Code))
			case f.Code != reason.DiskSlow: // the lab's may well be
				got = append(got, fmt.Sprintf("%s %s", f.Node, f.Code))
			}
		}
		slices.Sort(got)
		healthy := !slices.ContainsFunc(report.Findings, operator.Finding.Counts)
		if !slices.Equal(slices.Compact(got), want) || (failure == nil) != healthy {
			return fmt.Errorf("its success is %t, and it prints %s", failure == nil, out)
		}
		return nil
	})
	return report
}

// awaitConditions takes a status, and then types without their prefix.
func awaitConditions(s *scenario.Scene, node, status string, types ...string) {
	s.T.Helper()
	var path string
	for _, kind := range types {
		path += fmt.Sprintf(`{.status.conditions[?(@.type=="Prole%s")].status}`, kind)
	}
	s.AwaitKubectl(fmt.Sprintf("%s has %s as %s", node, types, status), strings.Repeat(status, len(types)),
		"get", "node", node, "-o", "jsonpath="+path)
}

// The sensors, and the root filesystem of a Pi: a mirror of its eMMC and a USB disk.
const (
	piVoltage = "/sys/class/hwmon/hwmon1"
	piZone    = "/sys/class/thermal/thermal_zone0"
	piEMMC    = "/sys/devices/platform/emmc2bus/mmc0/block/mmcblk0"
	piUSB     = "/sys/devices/pci0000:00/usb2/2-1/2-1:1.0/host0/block/sda"
	piMirror  = "/sys/devices/virtual/block/md0"
)

func makePi(s *scenario.Scene, n *scenario.Native) {
	for file, text := range map[string]string{
		"/proc/device-tree/model": "Raspberry Pi Compute Module 4 Rev 1.0\x00",
		"/proc/self/mountinfo":    "1 1 9:0 / / rw - ext4 /dev/md0 rw\n",
		piVoltage + "/name":       "rpi_volt", piVoltage + "/in0_lcrit_alarm": "0",
		piZone + "/type": "cpu-thermal", piZone + "/temp": "52000",
		piEMMC + "/device/life_time": "0x01 0x02", piUSB + "/size": "1024", piMirror + "/size": "1024",
	} {
		n.Put(file, text)
	}
	for link, target := range map[string]string{
		"/sys/dev/block/9:0": piMirror, "/sys/class/block/sda": piUSB, "/sys/class/block/mmcblk0": piEMMC,
		piMirror + "/slaves/sda": piUSB, piMirror + "/slaves/mmcblk0": piEMMC,
	} {
		s.Must(os.MkdirAll(filepath.Dir(n.Path(link)), 0o755))
		s.Must(os.Symlink(n.Path(target), n.Path(link)))
	}
}

func certificateEnding(s *scenario.Scene, in time.Duration, authority bool) string {
	public, key, err := ed25519.GenerateKey(nil)
	s.Must(err)
	template := &x509.Certificate{NotAfter: time.Now().Add(in), IsCA: authority, BasicConstraintsValid: true}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, key)
	s.Must(err)
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
}

func TestUpkeepHealthFindsWhatIsWrong(t *testing.T) {
	s := newScene(t, leanServers)
	a, b, c := s.Native("a", config.RoleInit), s.Native("b", config.RoleServer), s.Native("c", config.RoleServer)
	pi := s.Native("pi", config.RoleAgent)
	makePi(s, pi)
	a.Start()
	s.AwaitJoined(a.Addr)
	for _, n := range []*scenario.Native{b, c, pi} {
		n.Start()
	}
	s.UseNative(a)

	if report := awaitFindings(s); report.Machines != 4 || report.FailuresLeft == nil || *report.FailuresLeft != 1 {
		t.Errorf("a healthy cluster has the report %s", toJSON(t, report))
	}
	awaitConditions(s, "pi", "False", "Problem")
	const written = `jsonpath={.status.conditions[?(@.type=="ProleProblem")].lastHeartbeatTime}`

	s.Say("an old backup, and a new one")
	s.MustKubectl("-n", "kube-system", "create", "configmap", "prole-last-backup",
		`--from-literal=v1={"last": "2026-01-02T03:04:00Z"}`)
	awaitFindings(s, " backup-old")
	passphrase := filepath.Join(s.Lab.Dir(), "passphrase")
	s.Must(os.WriteFile(passphrase, []byte("correct horse battery staple"), 0o600))
	mustCLI(s, "backup", filepath.Join(s.Lab.Dir(), "backup"), "--passphrase-file", passphrase)
	if last := awaitFindings(s).LastBackup; time.Since(last).Abs() > s.Timeout {
		t.Errorf("the last backup is said to be of %v", last)
	}

	s.Say("all goes wrong on the Pi; its dip is over before anyone looks")
	log, err := os.OpenFile(pi.Path("/dev/kmsg"), os.O_WRONLY|os.O_APPEND, 0)
	s.Must(err)
	_, err = log.WriteString("2,1,9000000,-;hwmon hwmon1: Undervoltage detected!\n" +
		"6,2,9100000,-;hwmon hwmon1: Voltage normalised\n" +
		"6,3,9200000,-;usb 2-1: reset SuperSpeed USB device number 2 using xhci_hcd\n" +
		"3,4,9300000,-;I/O error, dev sda, sector 2048 op 0x1:(WRITE) flags 0x0 phys_seg 1 prio class 2\n")
	s.Must(errors.Join(err, log.Close()))
	passing := map[string]string{
		"/disk-free": "4 3", "/var/lib/rancher/k3s/agent/x.crt": certificateEnding(s, 48*time.Hour, false),
		"/var/lib/rancher/k3s/agent/x-ca.crt": certificateEnding(s, 48*time.Hour, true),
	}
	for file, text := range passing {
		pi.Put(file, text)
	}
	pi.Put(piZone+"/temp", "83500")
	pi.Put(piEMMC+"/device/life_time", "0x01 0x0a")
	awaitFindings(s, "pi under-voltage", "pi too-hot", "pi low-space", "pi low-inodes", "pi disk-errors",
		"pi usb-resets", "pi disk-worn", "pi certificate-ending", "pi ca-ending")
	out, err := s.CLI("health")
	wantContains(t, "health", fmt.Sprint(out, err), "pi: under-voltage", "It has dipped once", "83 °C",
		"`prole-image reboot pi`", "exit status 1")
	awaitConditions(s, "pi", "True", "Problem", "UnderVoltage", "TooHot", "LowSpace", "LowInodes", "DiskErrors",
		"UsbResets", "DiskWorn", "CertificateEnding", "CaEnding")
	before := s.MustKubectl("get", "node", "pi", "-o", written)
	s.AwaitReady("pi")
	s.AwaitKubectl("the Node has no taint", "", "get", "node", "pi", "-o", "jsonpath={.spec.taints}")

	s.Say("a server dies")
	c.PowerCut()
	s.Await("health finds the quorum at risk", func() error {
		out, _ := s.CLI("health") // it exits with 1
		for _, want := range []string{"c: silent", "the cluster: quorum-at-risk", "it can lose 0 more. Down: c."} {
			if !strings.Contains(out, want) {
				return fmt.Errorf("it prints %s", out)
			}
		}
		return nil
	})
	awaitConditions(s, "a", "True", "QuorumAtRisk")
	if after := s.MustKubectl("get", "node", "pi", "-o", written); after != before {
		t.Errorf("the Pi's condition of %s was written again at %s, with no change", before, after)
	}

	s.Say("the Pi loses its power, and returns with a wrong clock and a dead sensor")
	pi.PowerCut()
	for file := range passing {
		s.Must(os.Remove(pi.Path(file)))
	}
	pi.Put("/dev/kmsg", "")
	pi.Put(piEMMC+"/device/life_time", "0x01 0x02")
	pi.Put(piZone+"/temp", "")
	pi.Start("-ahead", "10m")
	awaitFindings(s, "c silent", " quorum-at-risk", "pi unclean-boot", "pi clock-differs", "pi clock-skew",
		"pi too-hot?")
	awaitConditions(s, "pi", "True", "UncleanBoot", "ClockSkew")
	awaitConditions(s, "pi", "Unknown", "TooHot")
	awaitConditions(s, "pi", "False", "UnderVoltage", "LowSpace", "LowInodes", "DiskErrors", "UsbResets", "DiskWorn",
		"CertificateEnding", "CaEnding")
	for event, kind := range map[string]string{
		"UnderVoltage": "Warning", "UnderVoltageEnded": "Normal", "TooHotUnknown": "Warning",
	} {
		s.AwaitKubectl("there is one Event "+event, kind, "get", "events", "-o", "jsonpath={.items[*].type}",
			"--field-selector=involvedObject.name=pi,reason="+event)
	}
	wantContains(t, "kubectl describe", s.MustKubectl("describe", "node", "pi"), "UnderVoltageEnded")
}
