// Command packaging is the second half of `make dist`. It runs in the top
// directory, and packs the programs that make has built into dist/:
//
//	packaging VERSION DIR/OS-ARCH...
//
// The same commit and Go version give the same bytes.
package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/cli"
	"github.com/prole-image/prole-image/internal/lib/hint"
)

const (
	program = "prole-image"
	distDir = "dist"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "error:", err)
		if next := hint.Next(err); next != "" {
			fmt.Fprintln(os.Stderr, "next:", next)
		}
		os.Exit(hint.ExitCode(err))
	}
}

// release is one version, and what its platforms share.
type release struct {
	version string
	date    time.Time
	// files go beside each program.
	files tree
	sums  bytes.Buffer
}

func run(args []string) (err error) {
	if len(args) < 2 {
		return hint.Usage(hint.With(errors.New("a version and a platform are needed"),
			"run `make dist VERSION=v1.2.3 PLATFORMS=linux-amd64`"))
	}
	r := &release{version: args[0]}
	r.date, err = sourceDate()
	if err != nil {
		return err
	}
	if err := r.gather(); err != nil {
		return err
	}
	if err := os.MkdirAll(distDir, 0o755); err != nil {
		return err
	}
	for _, dir := range args[1:] {
		if err := r.pack(dir); err != nil {
			return fmt.Errorf("pack %s: %w", dir, err)
		}
	}
	return write("SHA256SUMS", r.sums.Bytes())
}

// sourceDate is SOURCE_DATE_EPOCH, or else the time of the commit, or outside git the present.
func sourceDate() (time.Time, error) {
	text := os.Getenv("SOURCE_DATE_EPOCH")
	if text == "" {
		out, err := exec.Command("git", "log", "-1", "--no-show-signature", "--format=%ct").Output()
		text = strings.TrimSpace(string(out))
		if err != nil {
			text = fmt.Sprint(time.Now().Unix())
		}
	}
	seconds, err := strconv.ParseInt(text, 10, 64)
	return time.Unix(seconds, 0).UTC(), hint.With(err, "set SOURCE_DATE_EPOCH to seconds since 1970, or unset it")
}

func (r *release) gather() (err error) {
	r.files = tree{"man/" + program + ".1": []byte(cli.Manual(r.version, r.date))}
	for shell, name := range map[string]string{
		"bash": program + ".bash", "zsh": "_" + program, "fish": program + ".fish", "powershell": program + ".ps1",
	} {
		var script, failure bytes.Buffer
		if cli.Run(context.Background(), []string{"completion", shell}, nil, &script, &failure) != 0 {
			return fmt.Errorf("make the completion for %s: %s", shell, &failure)
		}
		r.files["completions/"+name] = script.Bytes()
	}
	docs, _ := filepath.Glob("docs/*.*") // the pattern is valid
	for _, name := range append(docs, "README.md", "CHANGELOG.md", "LICENSE") {
		r.files[filepath.ToSlash(name)], err = os.ReadFile(name)
		if err != nil {
			return hint.With(err, "run `make dist` in the top directory")
		}
	}
	return nil
}

// pack makes the archive of the program in dir, which is named OS-ARCH, and for Linux the .deb.
func (r *release) pack(dir string) error {
	platform := filepath.Base(dir)
	goos, arch, _ := strings.Cut(platform, "-")
	name := strings.Join([]string{program, r.version, platform}, "-")
	executable, suffix, archive := program, ".tar.gz", tarball
	if goos == "windows" {
		executable, suffix, archive = program+".exe", ".zip", zipped
	}
	binary, err := os.ReadFile(filepath.Join(dir, executable))
	if err != nil {
		return err
	}
	files := maps.Clone(r.files)
	files[executable] = binary
	files["THIRD-PARTY-LICENSES"], err = licences(goos, arch)
	if err != nil {
		return err
	}
	data, err := archive(name, files, r.date)
	if err != nil {
		return err
	}
	if err := r.publish(name+suffix, data); err != nil || goos != "linux" {
		return err
	}
	data, err = r.deb(files, arch)
	if err != nil {
		return err
	}
	return r.publish(name+".deb", data)
}

// publish writes a file, and lists it as sha256sum would.
func (r *release) publish(name string, data []byte) error {
	fmt.Fprintf(&r.sums, "%x  %s\n", sha256.Sum256(data), name)
	return write(name, data)
}

func write(name string, data []byte) error {
	path := filepath.Join(distDir, name)
	fmt.Println(path)
	return os.WriteFile(path, data, 0o644)
}

// goTool runs the go tool in dir, and lets its errors through to the user.
func goTool(dir string, env []string, args ...string) (string, error) {
	cmd := exec.Command("go", args...)
	cmd.Dir, cmd.Env, cmd.Stderr = dir, append(os.Environ(), env...), os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return "", hint.With(fmt.Errorf("go %s: %w", strings.Join(args[:2], " "), err),
			"see its message above; on a first run it needs to download modules")
	}
	return strings.TrimSpace(string(out)), nil
}
