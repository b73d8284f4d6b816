package base

import (
	"crypto/sha256"
	"crypto/sha512"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/lab/site"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/project/lock"
)

// disk is a raw image that says which one it is.
func disk(label string) []byte { return fmt.Appendf(nil, "%-1024s", label) }

// project is a directory with a lock, from which builds are made against one site.
type project struct {
	*testing.T
	site     *site.Site
	board    string
	cache    *download.Cache
	lockPath string
}

func newProject(t *testing.T, board string) *project {
	return &project{t, site.New(t), board, newCache(t), filepath.Join(t.TempDir(), lock.FileName)}
}

// build resolves spec, saves the lock and returns the image's label.
func (p *project) build(spec string) (string, error) {
	board, _ := boards.Lookup(p.board)
	lk, err := lock.Load(p.lockPath)
	if err != nil {
		return "", err
	}
	client := &download.Client{Mirror: p.site.URL, RetryDelay: time.Millisecond}
	b, err := Resolve(p.Context(), spec, Options{Board: board, Client: client, Cache: p.cache, Lock: lk})
	if saveErr := lk.Save(); saveErr != nil {
		p.Fatal(saveErr)
	}
	if err != nil {
		return "", err
	}
	defer b.Close()
	view, err := b.Raw(p.Context())
	if err != nil {
		return "", err
	}
	data, err := io.ReadAll(view)
	return strings.TrimSpace(string(data)), err
}

func (p *project) builds(spec, want string) {
	p.Helper()
	if got, err := p.build(spec); got != want {
		p.Fatalf("%q gave %q, %v; want %q", spec, got, err, want)
	}
}

func (p *project) buildsOffline(spec, want string) {
	p.Helper()
	before := len(p.site.Requests())
	p.builds(spec, want)
	if extra := p.site.Requests()[before:]; len(extra) > 0 {
		p.Errorf("%q asked for %v", spec, extra)
	}
}

func (p *project) fails(spec, want string) error {
	p.Helper()
	before := p.lockText()
	_, err := p.build(spec)
	if err == nil || !strings.Contains(err.Error()+"; "+hint.Next(err), want) {
		p.Errorf("%q gave %v; hint %q; want %q", spec, err, hint.Next(err), want)
	}
	if p.lockText() != before {
		p.Errorf("%q failed, yet changed the lock", spec)
	}
	return err
}

func (p *project) lockText() string {
	data, _ := os.ReadFile(p.lockPath)
	return string(data)
}

func TestEveryNamedBaseIsFoundAndStaysPinned(t *testing.T) {
	for _, name := range []string{"rpi4", "x86"} {
		board, _ := boards.Lookup(name)
		for _, named := range board.Bases() {
			t.Run(name+"/"+named.Name, func(t *testing.T) {
				t.Parallel()
				p := newProject(t, name)
				p.site.Base(named.Name, name, disk("older"))
				url := p.site.Base(named.Name, name, disk("newest"))
				p.builds(named.Name, "newest")
				if !strings.Contains(p.lockText(), url) {
					t.Errorf("the lock lacks %s:\n%s", url, p.lockText())
				}

				p.site.Base(named.Name, name, disk("later"))
				p.buildsOffline(named.Name, "newest")
				p.cache = newCache(t)
				p.builds(named.Name, "newest")

				p.cache = newCache(t)
				p.site.Remove(url)
				_ = p.fails(named.Name, fmt.Sprintf(`delete the entry "%s/%s"`, named.Name, named.Arch))
				if err := os.Remove(p.lockPath); err != nil {
					t.Fatal(err)
				}
				p.builds(named.Name, "later")
			})
		}
	}
}

func TestReleasesWithoutTheImageArePassedOver(t *testing.T) {
	p := newProject(t, "rpi5")
	p.site.Base("raspios-trixie", "rpi5", disk("trixie"))
	p.site.Remove(p.site.Base("raspios-trixie", "rpi5", disk("being uploaded")) + ".sha256")
	p.site.Base("raspios-forky", "rpi5", disk("the next system"))
	p.builds("", "trixie")
}

func TestFaultsOfTheSiteNeverPinAnOlderRelease(t *testing.T) {
	for suffix, want := range map[string]string{
		"/images/": "not a directory listing", "-06-16/": "not a directory listing", ".sha256": "web page",
		".img.xz": "web page",
	} {
		p := newProject(t, "rpi4")
		p.site.Base("raspios-trixie", "rpi4", disk("older"))
		p.site.Base("raspios-trixie", "rpi4", disk("newest"))
		p.site.Fail(suffix, site.HTML, 1)
		_ = p.fails("", want)
		p.site.Fail(suffix, site.Unavailable, site.Always)
		_ = p.fails("", "503")
		p.site.ClearFaults()
		p.site.Fail(".img.xz", site.Corrupt, 1)
		_ = p.fails("", "checksum does not match")
		p.builds("", "newest")
	}
}

func TestURL(t *testing.T) {
	const url = "https://files.example/my.img"
	p := newProject(t, "x86")
	p.site.Put(url, disk("first"))
	signed := "https://me:s3cret@files.example/my.img?sig=s3cret"
	p.builds(signed, "first")
	if text := p.lockText(); strings.Contains(text, "s3cret") || !strings.Contains(text, url) {
		t.Errorf("the lock is:\n%s", text)
	}

	p.site.Put(url, disk("second"))
	p.buildsOffline(signed, "first")
	p.builds(url+"?id=2", "second")
	p.cache = newCache(t)
	_ = p.fails(signed, "delete the entry")

	p.site.Put(url+".sha256", fmt.Appendf(nil, "%x  renamed.img\n", sha256.Sum256(disk("other"))))
	_ = p.fails(url, "checksum does not match")
	_ = p.fails(url+"#sha256=12", "not a checksum")
	p.builds(fmt.Sprintf("%s#sha512=%x", url, sha512.Sum512(disk("second"))), "second")
	p.buildsOffline(url, "second")
}

func TestFilesAndMistakes(t *testing.T) {
	p := newProject(t, "rpi4")
	t.Chdir(t.TempDir())
	p.buildsOffline(write(t, "mine", disk("mine")), "mine")
	if text := p.lockText(); text != "" {
		t.Errorf("a local file was pinned:\n%s", text)
	}
	write(t, p.lockPath, []byte("version: 1\nbases: {raspios-trixie/arm64: {url: x, checksum: ''}}\n"))
	for spec, want := range map[string]string{
		"raspios-trixy": "did you mean raspios-trixie?", "ubuntu-22.04": "neither a file nor",
		"debian-cloud": "for rpi4",
		"gone.img.xz":  "check the path", "ftp://files.example/a": "not a valid http",
		"raspios-trixie": "delete the entry",
	} {
		if err := p.fails(spec, want); hint.ExitCode(err) != 2 {
			t.Errorf("%s exits with %d", spec, hint.ExitCode(err))
		}
	}
}

func TestNewestIsByNumber(t *testing.T) {
	got := matching([]string{"u-24.04-pi", "u-24.04.9-pi", "u-24.04.10-pi", "u-24.04.9-pi", "u-24.04.11-pi.zsync"},
		`u-[.0-9]+-pi`)
	if want := []string{"u-24.04.10-pi", "u-24.04.9-pi", "u-24.04-pi"}; !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}
