//go:build linux && e2e

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"filippo.io/age"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// nas is a directory that stands for a share, which every server has at /mnt/nas.
type nas struct {
	*scenario.Scene
	dir, key, recipient string
}

func newNAS(t *testing.T, settings string) nas {
	identity, err := age.GenerateX25519Identity()
	s := newScene(t, settings+"storage: {mounts: [{path: /mnt/nas}]}\n"+
		fmt.Sprintf("backups: {every: 1m, keep: 2, to: /mnt/nas/prole, recipient: %s}", identity.Recipient()))
	s.Must(err)
	n := nas{s, s.Lab.Dir(), filepath.Join(s.Lab.Dir(), "key.txt"), identity.Recipient().String()}
	s.Must(os.WriteFile(n.key, []byte(identity.String()+"\n"), 0o600))
	return n
}

func (n nas) server(name string, role config.Role, flags ...string) *scenario.Native {
	server := n.Native(name, role)
	n.Must(os.MkdirAll(server.Path("/mnt"), 0o755))
	n.Must(os.Symlink(n.dir, server.Path("/mnt/nas")))
	server.Start(flags...)
	return server
}

func (n nas) files() []string {
	files, _ := filepath.Glob(filepath.Join(n.dir, "prole/prole-*.age"))
	return files
}

// awaitNew returns a copy of a backup that was begun after the call.
func (n nas) awaitNew() string {
	before, begun := map[string]bool{}, 0
	for _, file := range n.files() {
		before[file] = true
	}
	saved := filepath.Join(n.Lab.Dir(), "backup.age")
	n.Await("two more backups are written", func() (err error) {
		for _, file := range n.files() {
			if !before[file] {
				before[file] = true
				begun++
				err = os.Link(file, fmt.Sprint(saved, begun))
			}
		}
		if begun < 2 {
			return fmt.Errorf("%d are", begun)
		}
		return err
	})
	return fmt.Sprint(saved, begun)
}

func (n nas) restoreOnANewMachine(file string) {
	fresh := n.Native("fresh", config.RoleServer)
	fresh.Start("-speed", "2")
	n.Await("the new machine answers", func() error {
		_, err := n.CLI("logs", "fresh")
		return err
	})
	mustCLI(n.Scene, "restore", file, "fresh", "--yes", "--identity", n.key)
	wantConfigMaps(n.Scene, fresh, "before")
}

func TestUpkeepRestoresAScheduledBackupOfEtcd(t *testing.T) {
	n := newNAS(t, bareServers)
	a := n.server("a", config.RoleInit, fast...)
	n.AwaitJoined(a.Addr)
	b, c := n.server("b", config.RoleServer, "-speed", "5"), n.server("c", config.RoleServer, "-speed", "5")
	n.AwaitJoined(b.Addr)
	n.AwaitJoined(c.Addr)
	n.UseNative(a)
	n.MustKubectl("create", "configmap", "before")
	awaitLog(n.Scene, a, "wrote a backup")

	n.Say("the server that has been writing dies")
	a.PowerCut()
	file := n.awaitNew()
	n.Await("only two are kept", func() error {
		if files := n.files(); len(files) != 2 {
			return fmt.Errorf("there are %v", files)
		}
		return nil
	})
	b.PowerCut()
	c.PowerCut()
	n.restoreOnANewMachine(file)
}

func TestUpkeepRestoresAScheduledBackupOfSQLite(t *testing.T) {
	n := newNAS(t, strings.Replace(bareServers, "servers: 3", "servers: 1", 1))
	server := n.server("server", config.RoleInit, fast...)
	n.AwaitJoined(server.Addr)
	n.UseNative(server)
	n.MustKubectl("create", "configmap", "before")
	file := n.awaitNew()
	if starts := strings.Count(server.Process.Log(), "starting k3s.service"); starts != 1 {
		t.Errorf("k3s was started %d times", starts)
	}

	n.Say("the share goes, and nothing is written in its place")
	n.Must(os.Remove(server.Path("/mnt/nas")))
	n.Await("health shows the failure", func() error {
		command := n.Laptop.Command(n.Binary("./cmd/prole-image", "amd64"), "health", "--config", n.Config)
		if out, _ := command.CombinedOutput(); !strings.Contains(string(out), "backup-failed") {
			return fmt.Errorf("it says: %s", out)
		}
		return nil
	})
	if left, _ := os.ReadDir(server.Path("/mnt")); len(left) > 0 || len(n.files()) < 2 {
		t.Errorf("the boot disk has %v, and the share %v", left, n.files())
	}

	n.Say("the share hangs, as a pipe without a writer does, and the node goes on")
	n.Must(syscall.Mkfifo(server.Path("/mnt/nas"), 0o600))
	n.Await("a backup is under way", func() error {
		record, err := n.Kubectl("get", "configmap", "-n", "kube-system", "prole-backups", "-o", "jsonpath={.data}")
		if !strings.Contains(record, "writing") {
			return fmt.Errorf("the record is %s: %w", record, err)
		}
		return nil
	})
	mustCLI(n.Scene, "backup", file+".by-hand", "--recipient", n.recipient)
	server.PowerCut()
	n.restoreOnANewMachine(file)
}
