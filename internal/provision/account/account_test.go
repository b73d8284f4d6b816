package account

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/config"
)

func vendor() fstest.MapFS {
	file := func(mode fs.FileMode, lines ...string) *fstest.MapFile {
		return &fstest.MapFile{Mode: mode, Data: []byte(strings.Join(lines, "\n") + "\n")}
	}
	return fstest.MapFS{
		"etc/passwd": file(0o644, "root:x:0:0:root:/root:/bin/bash", "games:x:5:60::/usr/games:/usr/sbin/nologin",
			"pi:x:1000:1000:,,,:/home/pi:/usr/sbin/nologin"),
		"etc/shadow": file(0o640, "root::19000:0:99999:7:::", "games:*:19000:0:99999:7:::",
			"pi:$6$s$raspberry:0:0:99999:7:::"),
		"etc/shadow-": file(0o640, "pi:$6$s$raspberry:0:0:99999:7:::"),
		"etc/group": file(0o644, "root:x:0:", "sudo:x:27:pi", "games:x:60:", "admin:x:110:",
			"input:x:999:", "pi:x:1000:"),
		"etc/gshadow": file(0o640, "root:*::", "sudo:*::pi", "games:*::", "admin:!::", "input:!::",
			"pi:!::"),
		"etc/skel/.profile":            file(0o644, "# profile"),
		"bin/bash":                     file(0o755),
		"home/pi/.ssh/authorized_keys": {Data: []byte("ssh-ed25519 OLD")},
	}
}

func prepare(t *testing.T, base fstest.MapFS, user config.User) *draft.Draft {
	t.Helper()
	d := draft.New(base)
	changes, _, err := LockPasswords(d)
	if err == nil {
		err = d.Apply(changes...)
	}
	if err == nil {
		changes, err = Plan(d, user)
	}
	if err == nil {
		err = d.Apply(changes...)
	}
	if err != nil {
		t.Fatal(err)
	}
	return d
}

func wantLines(t *testing.T, d *draft.Draft, want map[string][]string) {
	t.Helper()
	for name, lines := range want {
		data, _ := d.ReadFile(name)
		for _, line := range lines {
			if !slices.Contains(strings.Split(string(data), "\n"), line) {
				t.Errorf("%s lacks %q:\n%s", name, line, data)
			}
		}
	}
}

func TestNewUser(t *testing.T) {
	d := prepare(t, vendor(), config.User{Name: "ada", SSHKeys: []string{"ssh-ed25519 NEW"}})
	wantLines(t, d, map[string][]string{
		"etc/passwd":                    {"ada:x:1001:1001::/home/ada:/bin/bash"},
		"etc/shadow":                    {"root:!:19000:0:99999:7:::", "pi:!:0:0:99999:7:::", "ada:*:::::::"},
		"etc/group":                     {"sudo:x:27:pi,ada", "k3s:x:998:ada", "ada:x:1001:"},
		"etc/gshadow":                   {"sudo:*::pi,ada", "k3s:!::ada"},
		"home/ada/.profile":             {"# profile"},
		"home/ada/.ssh/authorized_keys": {"ssh-ed25519 NEW"},
	})
	for name, mode := range map[string]fs.FileMode{"home/ada": 0o700, "home/ada/.ssh": 0o700,
		"home/ada/.ssh/authorized_keys": 0o600} {
		info, _ := d.Stat(name)
		if uid, gid := draft.Owner(info); uid != 1001 || gid != 1001 || info.Mode().Perm() != mode {
			t.Errorf("%s is %d:%d %v", name, uid, gid, info.Mode())
		}
	}
	if draft.Exists(d, "/etc/shadow-") {
		t.Error("the backup of the old passwords is left")
	}
}

func TestVendorUserIsTakenOver(t *testing.T) {
	wantLines(t,
		prepare(t, vendor(), config.User{Name: "pi", SSHKeys: []string{"ssh-ed25519 NEW"}, PasswordHash: "$6$mine"}),
		map[string][]string{
			"etc/passwd":                   {"pi:x:1000:1000:,,,:/home/pi:/bin/bash"},
			"etc/shadow":                   {"pi:$6$mine:::::::"},
			"etc/group":                    {"sudo:x:27:pi", "k3s:x:998:pi"},
			"home/pi/.ssh/authorized_keys": {"ssh-ed25519 OLD", "ssh-ed25519 NEW"},
		})
}

func TestGroupOfTheUsersNameIsReused(t *testing.T) {
	wantLines(t, prepare(t, vendor(), config.User{Name: "admin"}), map[string][]string{
		"etc/passwd": {"admin:x:1001:110::/home/admin:/bin/bash"},
	})
}

func TestSystemAccountIsRefused(t *testing.T) {
	for _, name := range []string{"root", "games"} {
		if _, err := Plan(vendor(), config.User{Name: name}); hint.ExitCode(err) != 2 {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestLockPasswordsNamesTheAccounts(t *testing.T) {
	if _, locked, err := LockPasswords(vendor()); !slices.Equal(locked, []string{"root", "pi"}) {
		t.Errorf("locked %q, %v", locked, err)
	}
}

func TestFilesAsEditorsSaveThem(t *testing.T) {
	user := config.User{Name: "ada"}
	clean, messy := prepare(t, vendor(), user), vendor()
	names := []string{"etc/passwd", "etc/shadow", "etc/group", "etc/gshadow"}
	for _, name := range names {
		spaced := strings.ReplaceAll(string(messy[name].Data), "\n", " \r\n\r\n")
		messy[name].Data = []byte("\ufeff" + strings.TrimSpace(spaced))
	}
	d := prepare(t, messy, user)
	for _, name := range names {
		got, _ := d.ReadFile(name)
		if want, _ := clean.ReadFile(name); string(got) != string(want) {
			t.Errorf("%s is\n%s\nwant\n%s", name, got, want)
		}
	}
}

func TestDamagedFileNamesTheLine(t *testing.T) {
	base := vendor()
	base["etc/passwd"].Data = append(base["etc/passwd"].Data, "half:x:12"...)
	if _, _, err := LockPasswords(base); err == nil ||
		!strings.Contains(err.Error(), "/etc/passwd in the base: line 4") {
		t.Errorf("got %v", err)
	}
}

func TestByteOrderMarkAfterWhiteSpaceIsRefused(t *testing.T) {
	for _, mark := range []string{"\ufeff", "\xff\xfe", "\xfe\xff"} {
		base := vendor()
		base["etc/shadow"].Data = append([]byte("\n "+mark), base["etc/shadow"].Data...)
		if _, err := Plan(base, config.User{Name: "pi"}); err == nil ||
			!strings.Contains(err.Error(), "/etc/shadow in the base: line 2 has a byte order mark") {
			t.Errorf("%q: got %v", mark, err)
		}
	}
}

func TestLookup(t *testing.T) {
	for spec, want := range map[string]Owner{
		"pi": {1000, 1000, "/home/pi"}, "pi:sudo": {1000, 27, "/home/pi"}, "12:34": {12, 34, ""},
	} {
		if got, err := Lookup(vendor(), spec); got != want {
			t.Errorf("%s is %v, %v", spec, got, err)
		}
	}
	for _, spec := range []string{"ghost", "pi:ghosts"} {
		if _, err := Lookup(vendor(), spec); err == nil {
			t.Errorf("%s was found", spec)
		}
	}
}

func TestShadowToolsAcceptTheResult(t *testing.T) {
	pwck, grpck := labtest.Tool(t, "pwck"), labtest.Tool(t, "grpck")
	base := vendor()
	// grpck looks members up on this machine, where only root is sure to exist.
	d, dir := prepare(t, base, config.User{Name: "ada"}), t.TempDir()
	members := strings.NewReplacer("pi,ada\n", "root\n", ":ada\n", ":root\n")
	for _, name := range []string{"passwd", "shadow", "group", "gshadow"} {
		data, _ := d.ReadFile("etc/" + name)
		if err := os.WriteFile(filepath.Join(dir, name), []byte(members.Replace(string(data))), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for _, args := range [][]string{{pwck, "-rq", "passwd", "shadow"}, {grpck, "-r", "group", "gshadow"}} {
		cmd := exec.Command(args[0], args[1:]...)
		cmd.Dir = dir
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Errorf("%s: %v\n%s", args[0], err, out)
		}
	}
}

// Whatever a base's account files hold, they are refused, or have the user afterwards.
func FuzzAccountFiles(f *testing.F) {
	seed := vendor()
	f.Add(seed["etc/passwd"].Data, seed["etc/shadow"].Data, seed["etc/group"].Data, seed["etc/gshadow"].Data)
	f.Fuzz(func(t *testing.T, passwd, shadow, group, gshadow []byte) {
		base := vendor()
		base["etc/passwd"].Data, base["etc/shadow"].Data = passwd, shadow
		base["etc/group"].Data, base["etc/gshadow"].Data = group, gshadow
		d := draft.New(base)
		if _, _, err := LockPasswords(d); err != nil {
			return
		}
		changes, err := Plan(d, config.User{Name: "pi"})
		if err != nil || d.Apply(changes...) != nil {
			return
		}
		if owner, err := Lookup(d, "pi"); err != nil {
			t.Errorf("the user is %+v: %v", owner, err)
		}
	})
}
