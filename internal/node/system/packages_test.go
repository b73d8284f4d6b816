//go:build linux

package system

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prole-image/prole-image/internal/lab/debs"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/shared/manifest"
)

func TestPackagesWaitForTheNetworkAndAreInstalledOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, names, commands := nodetest.New(t), []string{"open-iscsi", "nfs-common"}, make(chan string, 100)
		addressAt, mirrorAt := time.Now().Add(time.Hour+time.Second), time.Now().Add(2*time.Hour)
		online := func() bool { return time.Now().After(addressAt) }
		m.Run = func(_ context.Context, name string, args ...string) ([]byte, error) {
			commands <- strings.Join(args, " ")
			if name == "apt-get" && time.Now().Before(mirrorAt) {
				return nil, errors.New("no route")
			}
			return nil, nil
		}
		p := begin(t, m, manifest.Manifest{Packages: names})
		go p.Run(t.Context(), online)
		time.Sleep(time.Hour)
		if len(commands) > 0 {
			t.Errorf("without an address it ran %s", <-commands)
		}
		time.Sleep(time.Minute)
		if len(p.Warnings()) == 0 {
			t.Error("the failure does not show")
		}
		time.Sleep(2 * time.Hour)
		var last string
		for len(commands) > 0 {
			last = <-commands
		}
		if !strings.HasSuffix(last, "-- open-iscsi nfs-common") || len(p.Warnings()) > 0 {
			t.Errorf("the last command was %q", last)
		}
		begin(t, m, manifest.Manifest{Packages: names}).Run(t.Context(), online)
		if len(commands) > 0 {
			t.Errorf("the next boot ran %s", <-commands)
		}
	})
}

// listing has the real apt and dpkg work on a directory, in which the packages of base are installed.
func listing(t *testing.T, base []string, packages ...debs.Package) (*nodetest.Machine, func(...string) string) {
	labtest.Tool(t, "apt-get")
	m, mirror := nodetest.New(t), &debs.Mirror{Dir: t.TempDir()}
	for i := range packages {
		packages[i].Version = "1"
	}
	if err := errors.Join(mirror.Publish(packages...), debs.Init(m.Root, mirror)); err != nil {
		t.Fatal(err)
	}
	m.Run = debs.Runner(m.Root)
	byHand(t, m, "update")
	byHand(t, m, append([]string{"install"}, base...)...)
	return m, func(list ...string) string {
		t.Helper()
		if failed := begin(t, m, manifest.Manifest{Packages: list}).try(t.Context(), always); len(failed) > 0 {
			t.Errorf("with %q: %v", list, failed)
		}
		var installed []string
		for line := range strings.Lines(string(nodetest.Must(m.Run(t.Context(), "dpkg", "--get-selections")))) {
			if words := strings.Fields(line); words[1] == "install" {
				installed = append(installed, words[0])
			}
		}
		return strings.Join(installed, " ")
	}
}

func byHand(t *testing.T, m *nodetest.Machine, args ...string) {
	t.Helper()
	args = append([]string{"--yes", "--no-install-recommends"}, args...)
	if _, err := m.Run(t.Context(), "apt-get", args...); err != nil {
		t.Fatal(err)
	}
}

func TestDroppedPackagesGoUnlessTheyAreSomeoneElses(t *testing.T) {
	m, list := listing(t, []string{"base", "orphan"},
		debs.Package{Name: "base", Control: "Recommends: app\n"}, debs.Package{Name: "orphan"},
		debs.Package{Name: "app", Control: "Depends: lib, liked\n", Files: map[string]string{
			"DEBIAN/conffiles": "/etc/app.conf\n", "etc/app.conf": "kept",
			"DEBIAN/postrm": "#!/bin/sh\n[ $1 != purge ] || rm $DPKG_ROOT/var/lib/app\n",
		}},
		debs.Package{Name: "lib"}, debs.Package{Name: "liked"}, debs.Package{Name: "shared"},
		debs.Package{Name: "users", Control: "Depends: shared\n"})
	nodetest.Must(m.Run(t.Context(), "apt-mark", "auto", "orphan"))
	if got := list("app", "base", "shared"); got != "app base lib liked orphan shared" {
		t.Errorf("installed are %s", got)
	}
	m.Put("/var/lib/app", "data")
	byHand(t, m, "install", "users", "liked")
	if got := list(); got != "base liked orphan shared users" {
		t.Errorf("left are %s", got)
	}
	if m.Read("/etc/app.conf") != "kept" || m.Read("/var/lib/app") != "data" {
		t.Error("the package's settings or data are gone")
	}
	// Once it is the user's, it stays so.
	byHand(t, m, "install", "app")
	list("app")
	if got := list(); !strings.HasPrefix(got, "app ") {
		t.Errorf("left are %s", got)
	}
}

func TestADisplacedPackageReturns(t *testing.T) {
	const daemon = "Provides: time-daemon\nConflicts: time-daemon\nReplaces: time-daemon\n"
	_, list := listing(t, []string{"timesyncd"},
		debs.Package{Name: "timesyncd", Control: daemon}, debs.Package{Name: "chrony", Control: daemon},
		debs.Package{Name: "other"})
	got := list("chrony", "other") + ", " + list("chrony") + ", " + list()
	if got != "chrony other, chrony, timesyncd" {
		t.Errorf("installed were %s", got)
	}
}

func TestAPackageThatCannotBeConfiguredIsTakenOff(t *testing.T) {
	m, list := listing(t, nil, debs.Package{Name: "good"}, debs.Package{Name: "lib"}, debs.Package{
		Name: "bad", Control: "Depends: lib\n", Files: map[string]string{"DEBIAN/postinst": "#!/bin/sh\nexit 1\n"},
	})
	names := []string{"good", "bad"}
	if err := begin(t, m, manifest.Manifest{Packages: names}).install(t.Context(), names); err == nil {
		t.Error("the install has passed")
	}
	if got := list("good"); got != "good" {
		t.Errorf("installed are %s", got)
	}
}
