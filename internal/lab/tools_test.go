//go:build linux

package lab

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/labtest"
)

func TestToolsDiskFollowsTheInstalledTools(t *testing.T) {
	labtest.Tool(t, "mksquashfs")
	unsquashfs := labtest.Tool(t, "unsquashfs")
	cache := t.TempDir()
	t.Setenv("PROLE_LAB", cache)
	_, err := ToolsDisk()
	wantError(t, err, "not installed", cache)

	install := func(name, content string) {
		path := filepath.Join(cache, name)
		check(t, os.MkdirAll(filepath.Dir(path), 0o755))
		check(t, os.RemoveAll(path))
		check(t, os.WriteFile(path, []byte(content), 0o755))
	}
	for _, name := range append([]string{cniPlugins + "/bridge", xtables, guestLibs + "/xtables/a.so"},
		standinPrograms...) {
		install(name, name)
	}
	for _, name := range xtablesLibs {
		install(guestLibs+"/"+name, name)
	}
	// Debian's runc is a relative link, which would dangle on the disk.
	check(t, os.Remove(cache+"/guest/usr/bin/runc"))
	check(t, os.Symlink("../sbin/runc", cache+"/guest/usr/bin/runc"))

	for _, runc := range []string{"old", "newer"} {
		install("guest/usr/sbin/runc", runc)
		image, err := ToolsDisk()
		check(t, err)
		got, err := runTool(unsquashfs, "-cat", image, "bin/runc", "cni/bridge")
		check(t, err)
		if !strings.HasPrefix(got, runc) || !strings.HasSuffix(got, "cni/bridge") {
			t.Errorf("with the %s runc, the disk holds %q", runc, got)
		}
	}
}

func TestGoBuildReportsTheCompilersError(t *testing.T) {
	t.Setenv("PROLE_LAB", t.TempDir())
	_, err := GoBuild("./no/such/package", "arm64")
	wantError(t, err, "build ./no/such/package for arm64", "not found")
}
