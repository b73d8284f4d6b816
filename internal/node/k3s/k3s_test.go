package k3s

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// newInstall has a k3s that prints its own file.
func newInstall(t *testing.T) Install {
	read := func(_ context.Context, name string, _ ...string) ([]byte, error) { return os.ReadFile(name) }
	return Install{Root: t.TempDir(), Run: read}
}

func put(t *testing.T, i Install, name, content string, age time.Duration) {
	t.Helper()
	_, err := atomicfile.Write(i.path(name), []byte(content), 0o600)
	modified := time.Now().Add(-age).Truncate(time.Second)
	if err := errors.Join(err, os.Chtimes(i.path(name), time.Time{}, modified)); err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, i Install, c Config) (digest, text string) {
	t.Helper()
	digest, err := i.Write(c)
	if err != nil {
		t.Fatal(err)
	}
	return digest, i.readLine(configFile)
}

func TestAgentConfig(t *testing.T) {
	_, got := write(t, newInstall(t), Config{
		Name: "007", Role: config.RoleAgent, Address: netip.MustParseAddr("192.0.2.7"), Interface: "eth0",
		URL:    "https://192.0.2.1:6443",
		Keys:   config.K3sKeys{"node-label": config.List("all=1"), "flannel-iface": config.Scalar("mine0")},
		Labels: map[string]string{"disk": "ssd", RolePrefix + "storage": "true"}, Taints: []string{"a=b:NoSchedule"},
	})
	got = strings.ReplaceAll(strings.Join(strings.Fields(strings.TrimPrefix(got, header)), " "), `"`, "")
	want := "flannel-iface: mine0 node-ip: 192.0.2.7 node-label: - all=1 - disk=ssd node-name: 007 " +
		"node-taint: - a=b:NoSchedule server: https://192.0.2.1:6443 token-file: " + tokenFile
	if got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestOnlyAChangeRestarts(t *testing.T) {
	i := newInstall(t)
	c := Config{Name: "a", Role: config.RoleServer, Etcd: true, Init: true}
	before, text := write(t, i, c)
	c.Init = false
	after, later := write(t, i, c)
	if !strings.Contains(text, "cluster-init: true") || strings.Contains(later, "cluster-init") || before != after {
		t.Errorf("at first:\n%s\nlater:\n%s\nrestarted: %t", text, later, before != after)
	}
	put(t, i, tokenFile, "new", 0)
	if digest, _ := write(t, i, c); digest == after {
		t.Error("a new token does not restart k3s")
	}
}

func TestTheUsersRegistriesAreKept(t *testing.T) {
	i := newInstall(t)
	put(t, i, registriesFile, "mine", 0)
	if write(t, i, Config{}); i.readLine(registriesFile) != "mine" {
		t.Error("the user's file is gone")
	}
	mirrored := Config{Registries: config.Registries{Mirrors: map[string]config.Mirror{"a.invalid": {}}}}
	for range 2 {
		if write(t, i, mirrored); !strings.Contains(i.readLine(registriesFile), "a.invalid") {
			t.Error("the config's mirror is not there")
		}
	}
	if write(t, i, Config{}); i.readLine(registriesFile) != "mine" {
		t.Error("the user's file has not come back")
	}
	put(t, i, registriesFile, header+"ours", 0)
	if write(t, i, Config{}); i.exists(registriesFile) {
		t.Error("our own file outlives its settings")
	}
}

func TestTokens(t *testing.T) {
	i := newInstall(t)
	if i.Tokens().Save(Tokens{}) == nil {
		t.Error("an empty token was saved")
	}
	put(t, i, serverDir+"/db/state.db", "", 0)
	put(t, i, serverDir+"/token", Secure("abc", "server:secret")+"\n", 0)
	for token, drifted := range map[string]bool{"secret": false, Secure("def", "server:secret"): false, "other": true} {
		put(t, i, tokenFile, token, 0)
		if err := i.Tokens().CheckDrift(); reason.Is(err, reason.TokenDrift) != drifted {
			t.Errorf("with %s: %v", token, err)
		}
	}
}

func TestSyncBinary(t *testing.T) {
	const ran, older, newer = "k3s version 2", "k3s version 1", "k3s version 3"
	for name, tc := range map[string]struct {
		boot string
		age  time.Duration
		// flashed says that the image came with this k3s.
		flashed            bool
		wantBoot, wantKept string
	}{
		"a fresh image does not downgrade": {older, 48 * time.Hour, true, ran, ran},
		"a fresh image does not upgrade":   {newer, 48 * time.Hour, true, ran, ran},
		"an upgrade in place is kept":      {newer, time.Minute, false, newer, newer},
		"an upgrade under way is left":     {"k3s", 0, false, "k3s", ran},
		"a k3s that does not run":          {"junk", time.Minute, false, ran, ran},
		"damage that keeps size and time":  {"k3s version X", time.Hour, false, ran, ran},
	} {
		i := newInstall(t)
		put(t, i, paths.K3sBinary, ran, time.Hour)
		_, first := i.Binary().Sync(t.Context(), checksum(i.path(paths.K3sBinary)), false)
		put(t, i, paths.K3sBinary, tc.boot, tc.age)
		if tc.age == time.Hour {
			first = errors.Join(first, copyStamp(i.path(keptBinary), i.path(paths.K3sBinary)))
		}
		var flashed string
		if tc.flashed {
			flashed = checksum(i.path(paths.K3sBinary))
			first = errors.Join(first, os.Remove(i.path(syncedMark)))
		}
		_, err := i.Binary().Sync(t.Context(), flashed, true)
		boot, kept := i.readLine(paths.K3sBinary), i.readLine(keptBinary)
		if errors.Join(first, err) != nil || boot != tc.wantBoot || kept != tc.wantKept {
			t.Errorf("%s: the boot disk has %q and the data disk %q (%v, %v)", name, boot, kept, first, err)
		}
	}
	if _, err := newInstall(t).Binary().Sync(t.Context(), "", false); !errors.Is(err, ErrNoBinary) {
		t.Errorf("with none at all: %v", err)
	}
}

func TestAStagedK3sOutlastsAReflashOnlyOnceItIsKept(t *testing.T) {
	const staged, next = "k3s version 1", "k3s version 2"
	for keep, want := range map[bool]string{false: next, true: staged} {
		i := newInstall(t)
		put(t, i, paths.K3sBinary, staged, 2*time.Hour)
		sum, err := i.Binary().Stage()
		if keep {
			err = errors.Join(err, i.Binary().Keep(sum))
		}
		put(t, i, paths.K3sBinary, next, time.Hour)
		_, syncErr := i.Binary().Sync(t.Context(), checksum(i.path(paths.K3sBinary)), false)
		if got := i.readLine(paths.K3sBinary); got != want || errors.Join(err, syncErr) != nil {
			t.Errorf("kept: %t; the boot disk has %q (%v, %v)", keep, got, err, syncErr)
		}
	}
}

func TestUpgradeToTheImagesOwnVersionIsKept(t *testing.T) {
	const clusters, images = "k3s version 1", "k3s version 2"
	i := newInstall(t)
	put(t, i, paths.K3sBinary, images, 48*time.Hour)
	flashed := checksum(i.path(paths.K3sBinary))
	for age, version := range []string{images, clusters, images} {
		put(t, i, paths.K3sBinary, version, time.Duration(3-age)*time.Hour)
		_, err := i.Binary().Sync(t.Context(), flashed, true)
		if err != nil || i.readLine(paths.K3sBinary) != version || i.readLine(keptBinary) != version {
			t.Fatalf("%q was put on the boot disk, which now has %q (%v)", version, i.readLine(paths.K3sBinary), err)
		}
	}
}

func TestStagedImagesAreCopiedOnce(t *testing.T) {
	i := newInstall(t)
	put(t, i, paths.StagedImages+"/app.tar", "layers", time.Hour)
	copied := i.path(agentDir, "images/app.tar")
	err := i.Unhide()
	first, _ := os.Stat(copied)
	err = errors.Join(err, i.Unhide())
	second, _ := os.Stat(copied)
	if err != nil || i.readLine(agentDir, "images", filepath.Base(copied)) != "layers" || !os.SameFile(first, second) {
		t.Errorf("the archive is missing, or was copied twice (%v)", err)
	}
}

func TestOnlyAnUnfinishedEtcdIsInitialisedAgain(t *testing.T) {
	const wal, db = serverDir + "/db/etcd/member/wal/0.wal", serverDir + "/db/etcd/member/snap/db"
	const sqlite = serverDir + "/db/state.db"
	for name, tc := range map[string]struct {
		files      map[string]string
		unfinished bool
	}{
		"not begun":        {map[string]string{sqlite: ""}, false},
		"only a log":       {map[string]string{wal: "/bootstrap/1"}, true},
		"no secrets":       {map[string]string{wal: "", db: "/registry/"}, true},
		"half of a move":   {map[string]string{wal: "", db: "/bootstrap/1", sqlite: ""}, true},
		"with its secrets": {map[string]string{wal: "", db: "/bootstrap/1", sqlite + ".migrated": ""}, false},
		"unreadable":       {map[string]string{wal: "", db + "/x": ""}, false},
	} {
		i := newInstall(t)
		for file, text := range tc.files {
			put(t, i, file, text, 0)
		}
		if i.Etcd().Unfinished() != tc.unfinished {
			t.Errorf("%s: unfinished is %t", name, !tc.unfinished)
		}
	}
}

func TestAMemberIsFoundByItsNodesAnnotation(t *testing.T) {
	var node corev1.Node
	node.Name, node.Annotations = "pi-1a2b", map[string]string{MemberAnnotation: "pi-9f8e7d6c"}
	for member, want := range map[string]string{"pi-9f8e7d6c": "pi-1a2b", "no-node-0a0a0a0a": "no-node", "": ""} {
		if got := (EtcdMember{Name: member}).Node([]corev1.Node{{}, node}); got != want {
			t.Errorf("%q is on %q, want %q", member, got, want)
		}
	}
}

func TestABackupIsWholeAndNamesNoMachine(t *testing.T) {
	i := newInstall(t)
	for _, file := range []string{"state.db", "state.db-wal", "etcd/name", "snapshots/old"} {
		put(t, i, serverDir+"/db/"+file, "data", 0)
	}
	if err := i.SQLite().Copy(i.Scratch("backup")); err != nil {
		t.Fatal(err)
	}
	if entries, _ := os.ReadDir(i.Scratch("backup")); len(entries) != 2 {
		t.Errorf("it holds %v", entries)
	}
}

func TestAMoveIntoEtcdThatIsCutShortKeepsSQLite(t *testing.T) {
	i := newInstall(t)
	put(t, i, serverDir+"/db/etcd/member/wal/0.wal", "", 0)
	put(t, i, serverDir+"/db/state.db.migrated", "the cluster", 0)
	err := i.Etcd().DropUnfinished()
	if err != nil || i.Etcd().Exists() || i.readLine(serverDir, "db/state.db") != "the cluster" {
		t.Errorf("k3s would begin with nothing (%v)", err)
	}
}

func TestRegistriesThatCannotBeReadAreKept(t *testing.T) {
	i := newInstall(t)
	if err := os.MkdirAll(i.path(registriesFile), 0o755); err != nil {
		t.Fatal(err)
	}
	if _, err := i.Write(Config{}); err == nil || !i.exists(registriesFile) {
		t.Errorf("it is gone, or no error is given: %v", err)
	}
}
