//go:build linux && e2e

package e2e

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lab/terminal"
)

const (
	productModule = "github.com/prole-image/prole-image"
	releaseTag    = "v0.7.0"
	releaseName   = "prole-image-" + releaseTag + "-linux-" + runtime.GOARCH
	nobodyID      = 65534
)

// A tagged copy of this checkout is released, and a newcomer installs it in each of the three ways.
func TestOperateInstall(t *testing.T) {
	labtest.Root(t)
	for _, tool := range []string{"git", "make", "dpkg", "man"} {
		labtest.Tool(t, tool)
	}
	parallel(t, scenesPerCore/2) // it compiles
	repo := taggedCopy(t)
	outputIn(t, repo, "make", "dist", "PLATFORMS=linux-"+runtime.GOARCH)
	dist := filepath.Join(repo, "dist")
	wantContains(t, "sha256sum", outputIn(t, dist, "sha256sum", "--check", "--strict", "SHA256SUMS"),
		releaseName+".tar.gz: OK", releaseName+".deb: OK")
	nodeBinary := readFile(t, filepath.Join(repo, "internal/image/nodebin/bin/prole-firstboot-arm64"))

	t.Run("archive", func(t *testing.T) {
		user := newNewcomer(t)
		user.give(filepath.Join(dist, releaseName+".tar.gz"), "download.tar.gz")
		wantContains(t, "the archive", user.run("tar -xvf download.tar.gz"), "/LICENSE", "/docs/installing.md",
			"/man/prole-image.1", "/completions/_prole-image")
		wantContains(t, "the licences", user.run("grep ==== */THIRD-PARTY-LICENSES"), "Go, and", "spf13/cobra",
			"k8s.io/client-go")
		user.path = filepath.Join(user.home, releaseName)
		user.buildsAnImage(nodeBinary)
	})

	t.Run("deb", func(t *testing.T) {
		user, deb := newNewcomer(t), filepath.Join(dist, releaseName+".deb")
		wantContains(t, "the control file", outputIn(t, dist, "dpkg-deb", "--field", deb),
			"Version: "+releaseTag[1:]+"\n", "Architecture: "+runtime.GOARCH)
		root := publicDir(t)
		// Container images tell dpkg to leave out the documentation.
		dpkg := []string{"--root", root, "--log", os.DevNull, "--path-include", "*"}
		outputIn(t, dist, "dpkg", append(dpkg, "--install", deb)...)
		if faults := outputIn(t, dist, "dpkg", append(dpkg, "--verify", "prole-image")...); faults != "" {
			t.Errorf("dpkg --verify says:\n%s", faults)
		}
		user.path = filepath.Join(root, "usr/bin")
		user.env = []string{"XDG_DATA_DIRS=" + root + "/usr/share", "MANPATH=" + root + "/usr/share/man"}
		user.buildsAnImage(nodeBinary)
		user.readsTheManual()
		user.completesInBash()
		user.run(`cd "$XDG_DATA_DIRS" && test -s zsh/vendor-completions/_prole-image && ` +
			`test -s fish/vendor_completions.d/prole-image.fish`)

		outputIn(t, dist, "dpkg", append(dpkg, "--purge", "prole-image")...)
		if left, _ := filepath.Glob(root + "/usr/*"); len(left) > 0 {
			t.Errorf("removing the package leaves %s", left)
		}
	})

	t.Run("go install", func(t *testing.T) {
		user := newNewcomer(t)
		goEnv := func(name string) string { return strings.TrimSpace(outputIn(t, repo, "go", "env", name)) }
		outputIn(t, repo, "git", "clone", "--quiet", "--bare", "--no-hardlinks", ".",
			filepath.Join(user.home, "origin.git"))
		outputIn(t, user.home, "chown", "-R", fmt.Sprint(nobodyID), "origin.git")
		// The machine's modules serve as the proxy. Its build cache only saves time, and fits because of -trimpath.
		user.lend(filepath.Join(goEnv("GOMODCACHE"), "cache/download"), "proxy", true)
		user.lend(goEnv("GOCACHE"), "go-build", false)
		user.env = []string{"GOPROXY=file://" + user.home + "/proxy", "GOCACHE=" + user.home + "/go-build"}
		programs := filepath.Join(user.home, "go/bin")
		user.path = programs + ":" + filepath.Join(goEnv("GOROOT"), "bin")

		user.run(`git config --global "url.file://$HOME/origin.git.insteadOf" https://` + productModule)
		user.run(fmt.Sprintf("CGO_ENABLED=0 GOPRIVATE=%[1]s GOSUMDB=off go install -trimpath %[1]s/cmd/prole-image@%s",
			productModule, releaseTag))
		// What the installation was told is not known to the build.
		user.run("rm -rf origin.git .gitconfig")
		wantContains(t, "the first build", user.buildsAnImage(nodeBinary), "Compiling the node binary for arm64")
		wantContains(t, "the cache", user.run("prole-image cache list"), "prole-firstboot "+releaseTag+" arm64")

		user.path = programs
		user.run("rm prole-rpi4.img")
		if log := user.buildsAnImage(nodeBinary); strings.Contains(log, "Compiling") {
			t.Errorf("the second build compiles again:\n%s", log)
		}
	})
}

func outputIn(t *testing.T, dir, name string, args ...string) string {
	t.Helper()
	cmd := exec.Command(name, args...)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "GIT_CONFIG_GLOBAL="+os.DevNull)
	return combinedOutput(t, cmd)
}

func combinedOutput(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, out)
	}
	return string(out)
}

// taggedCopy commits the working tree, as it is, to a new repository.
func taggedCopy(t *testing.T) string {
	t.Helper()
	repo, checkout := t.TempDir(), labtest.RepoRoot(t)
	outputIn(t, repo, "git", "init", "--quiet")
	outputIn(t, repo, "git", "--work-tree", checkout, "add", "--all")
	outputIn(t, repo, "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit",
		"--quiet", "--message", "Release")
	outputIn(t, repo, "git", "reset", "--quiet", "--hard")
	outputIn(t, repo, "git", "tag", releaseTag)
	return repo
}

// publicDir is t.TempDir for a directory that other users can enter.
func publicDir(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	outputIn(t, dir, "chmod", "755", ".", "..")
	return dir
}

// newcomer is an ordinary user with an empty home, a base, a k3s, and no network.
type newcomer struct {
	t    *testing.T
	home string
	// path goes before the system's PATH, and env is added to the environment.
	path string
	env  []string
}

func newNewcomer(t *testing.T) *newcomer {
	user := &newcomer{t: t, home: publicDir(t), path: "/usr/bin"}
	user.must(os.Chown(user.home, nobodyID, nobodyID))
	user.give(fixture.Build(t, fixture.RaspiOSTrixie), "base.img")
	user.must(os.WriteFile(filepath.Join(user.home, "k3s"), fixture.ELF("arm64"), 0o644))
	return user
}

func (u *newcomer) must(err error) {
	u.t.Helper()
	if err != nil {
		u.t.Fatal(err)
	}
}

// give copies a file into the user's home.
func (u *newcomer) give(file, name string) {
	u.t.Helper()
	outputIn(u.t, u.home, "install", "-m", "644", file, name)
}

// lend mirrors a directory in the user's home with hard links, so that the user
// can add files and change none. A file that cannot be linked is copied only if needed.
func (u *newcomer) lend(dir, name string, needed bool) {
	u.t.Helper()
	u.must(fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		from, to := filepath.Join(dir, path), filepath.Join(u.home, name, path)
		switch {
		case err != nil:
			return err
		case entry.IsDir():
			u.must(os.Mkdir(to, 0o755))
			return os.Chown(to, nobodyID, nobodyID)
		case path == "trim.txt": // the go tool rewrites it
		case os.Link(from, to) != nil && needed:
			u.give(from, to)
		}
		return nil
	}))
}

func (u *newcomer) command(name string, args ...string) *exec.Cmd {
	cmd := exec.Command(name, args...)
	cmd.Dir = u.home
	cmd.Env = append([]string{"HOME=" + u.home, "PATH=" + u.path + ":/usr/bin:/bin", "LANG=C.UTF-8"}, u.env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Credential: &syscall.Credential{Uid: nobodyID, Gid: nobodyID}, Cloneflags: syscall.CLONE_NEWNET,
	}
	return cmd
}

// run runs a line of shell as the user, and returns all that it printed.
func (u *newcomer) run(line string) string {
	u.t.Helper()
	return combinedOutput(u.t, u.command("sh", "-c", line))
}

// buildsAnImage wants the release's version, and a valid image with its node binary. It returns what the build said.
func (u *newcomer) buildsAnImage(nodeBinary string) string {
	t := u.t
	t.Helper()
	wantContains(t, "version", u.run("prole-image version"), "prole-image "+releaseTag+"\n")
	log := u.run("prole-image build --board rpi4 --base base.img --k3s ./k3s")
	image := filepath.Join(u.home, "prole-rpi4.img")
	fixture.Fsck(t, image)
	programs := filepath.Join(fixture.Extract(t, image), "usr/local/bin")
	if readFile(t, filepath.Join(programs, "prole-firstboot")) != nodeBinary {
		t.Error("the image's node binary is not the release's")
	}
	if readFile(t, filepath.Join(programs, "k3s")) != string(fixture.ELF("arm64")) {
		t.Error("the image's k3s is not the one given")
	}
	return log
}

func (u *newcomer) readsTheManual() {
	t := u.t
	t.Helper()
	if warnings := u.run("MANWIDTH=80 man --warnings=w prole-image >manual.txt"); warnings != "" {
		t.Errorf("man warns:\n%s", warnings)
	}
	manual := u.run("cat manual.txt")
	wantContains(t, "the man page", manual, "prole-image "+releaseTag,
		"-b, --board BOARD", "prole-image build --board rpi4\n", "  init    a server")
	for name := range strings.Lines(u.run(`prole-image __completeNoDesc "" 2>/dev/null | grep -v :`)) {
		wantContains(t, "the man page", manual, "\n   prole-image "+strings.TrimSpace(name))
	}
}

// completesInBash leaves bash to find the package's script by itself.
func (u *newcomer) completesInBash() {
	u.t.Helper()
	shell := terminal.Start(u.t, u.command("bash", "--rcfile", bashCompletion(u.t)))
	shell.Type("echo ready $?" + terminal.Enter)
	shell.Await("ready 0")
	wantTab(shell, "prole-image bui", "prole-image build ")
	wantTab(shell, "prole-image build --board x", "prole-image build --board x86 ")
	wantTab(shell, "prole-image build --role=ag", "prole-image build --role=agent ")
	wantTab(shell, "prole-image build -b rpi4 --base deb", "prole-image build -b rpi4 --base debian ")
	wantTab(shell, "prole-image build --base bas", "prole-image build --base base.img ")
}
