package download

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/sha512"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/site"
	"github.com/prole-image/prole-image/internal/lib/hint"
)

const fileURL = "https://files.example/dir/a+b.img"

// TestMain sets the proxy first, since net/http reads the variables only once.
// Requests to 127.0.0.1 never go through a proxy, so other tests do not meet it.
func TestMain(m *testing.M) {
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, "proxied ", r.URL.Path)
	}))
	defer proxy.Close()
	for name, value := range map[string]string{"HTTP_PROXY": proxy.URL, "NO_PROXY": "", "no_proxy": ""} {
		if err := os.Setenv(name, value); err != nil {
			log.Fatal(err)
		}
	}
	m.Run()
}

func content(seed byte) []byte {
	data := make([]byte, 600<<10)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

func sha(data []byte) Sum { return Sum(fmt.Sprintf("sha256:%x", sha256.Sum256(data))) }

type fixture struct {
	*testing.T
	site   *site.Site
	client *Client
	data   []byte
	file   File
	dest   string
}

func setUp(t *testing.T) *fixture {
	s, data := site.New(t), content(1)
	s.Put(fileURL, data)
	client := &Client{Mirror: s.URL, RetryDelay: time.Millisecond}
	file := File{URL: fileURL, Sum: sha(data), Limit: 1 << 20}
	return &fixture{t, s, client, data, file, filepath.Join(t.TempDir(), "out")}
}

func (f *fixture) save() error { return f.client.Save(f.Context(), f.file, f.dest, 0o644) }

func (f *fixture) mustSave() {
	f.Helper()
	if err := f.save(); err != nil {
		f.Fatal(err)
	}
	if got, _ := os.ReadFile(f.dest); !bytes.Equal(got, f.data) {
		f.Fatalf("saved %d bytes that are not the file's", len(got))
	}
	if left := f.files(); len(left) != 1 {
		f.Errorf("left behind: %v", left)
	}
}

func (f *fixture) files() []fs.DirEntry {
	entries, _ := os.ReadDir(filepath.Dir(f.dest))
	return entries
}

// serve replaces the site with a handler.
func (f *fixture) serve(handler http.HandlerFunc) {
	server := httptest.NewServer(handler)
	f.Cleanup(server.Close)
	f.client.Mirror = server.URL
}

type countingBar struct {
	total, added int64
	done         int
	onAdd        func()
}

func (b *countingBar) Add(n int64) {
	b.added += n
	if b.onAdd != nil {
		b.onAdd()
	}
}
func (b *countingBar) Done() { b.done++ }

func (b *countingBar) start(_ string, total int64) Bar {
	b.total = total
	return b
}

func TestFaultsThatPassAreSurvived(t *testing.T) {
	// Eight cuts are more than the tries allowed, but each brings new bytes.
	for fault, times := range map[site.Fault]int{site.Cut: 8, site.Stall: 1, site.Unavailable: 3} {
		f := setUp(t)
		var bar countingBar
		f.client.Progress = bar.start
		if fault == site.Stall {
			f.client.stall = 500 * time.Millisecond
		}
		f.file.Sum = Sum(fmt.Sprintf("sha512:%x", sha512.Sum512(f.data)))
		f.site.Fail(".img", fault, times)
		f.mustSave()
		requests := f.site.Requests()
		if resumed := requests[len(requests)-1].Range != ""; resumed != (fault != site.Unavailable) {
			t.Errorf("fault %d: requests were %v", fault, requests)
		}
		if size := int64(len(f.data)); bar.total != size || bar.added != size || bar.done != 1 {
			t.Errorf("fault %d: the bar saw %+v", fault, bar)
		}
		f.mustSave()
		if len(f.site.Requests()) != len(requests) {
			t.Error("a file that was there already was fetched again")
		}
	}
}

func TestLastingFaultsLeaveNothing(t *testing.T) {
	for want, spoil := range map[string]func(*fixture){
		"web page":         func(f *fixture) { f.site.Fail("", site.HTML, site.Always) },
		"tried 5 times":    func(f *fixture) { f.site.Fail("", site.Unavailable, site.Always) },
		"does not match":   func(f *fixture) { f.site.Fail("", site.Corrupt, site.Always) },
		"no such file":     func(f *fixture) { f.site.Remove(fileURL) },
		"empty file":       func(f *fixture) { f.site.Put(fileURL, nil) },
		"without end":      func(f *fixture) { f.site.Redirect(fileURL, fileURL) },
		"than the limit":   func(f *fixture) { f.file.Limit = 1000 },
		"not a valid http": func(f *fixture) { f.client.Mirror = "127.0.0.1:1" },
		"limit of 1 MiB": func(f *fixture) {
			f.serve(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(bytes.Repeat(f.data, 4)) })
		},
	} {
		f := setUp(t)
		spoil(f)
		err := f.save()
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), fileURL) ||
			errors.Is(err, ErrUnreachable) {
			t.Errorf("got %v, want %q", err, want)
		}
		if left := f.files(); len(left) > 0 {
			t.Errorf("%s: left behind %v", want, left)
		}
	}
}

// interrupt leaves part of a download, as Ctrl-C does.
func (f *fixture) interrupt() {
	f.Helper()
	ctx, cancel := context.WithCancel(f.Context())
	defer cancel()
	client := *f.client
	client.Progress = (&countingBar{onAdd: cancel}).start
	f.site.Fail("", site.Stall, 1)
	if err := client.Save(ctx, f.file, f.dest, 0o644); !errors.Is(err, context.Canceled) {
		f.Fatalf("got %v", err)
	}
	if _, err := os.Stat(f.dest); err == nil {
		f.Fatal("a partial file has the final name")
	}
}

func TestNextRunResumes(t *testing.T) {
	f := setUp(t)
	f.interrupt()
	f.mustSave()
	if requests := f.site.Requests(); len(requests) != 2 || requests[1].Range == "" {
		t.Errorf("requests were %v", requests)
	}
}

func TestResumeNeverJoinsTwoFiles(t *testing.T) {
	for name, change := range map[string]func(*fixture){
		"replaced, with no checksum": func(f *fixture) {
			f.data, f.file.Sum = content(2), ""
			f.site.Put(fileURL, f.data)
		},
		"the part is damaged":  func(f *fixture) { _ = os.WriteFile(f.dest+partSuffix, []byte("junk"), 0o600) },
		"the part is too long": func(f *fixture) { _ = os.WriteFile(f.dest+partSuffix, make([]byte, 700<<10), 0o600) },
		"no ranges": func(f *fixture) {
			f.serve(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(f.data) })
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := setUp(t)
			f.interrupt()
			change(f)
			f.mustSave()
		})
	}
}

func TestHostThatNeverAnswersIsUnreachable(t *testing.T) {
	f := setUp(t)
	f.serve(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	if err := f.save(); !errors.Is(err, ErrUnreachable) || !strings.Contains(hint.Next(err), MirrorEnv) {
		t.Errorf("got %v; hint %q", err, hint.Next(err))
	}

	tries := 0
	err := f.client.retry(t.Context(), fileURL, func(*request) error {
		tries++
		return transient{errors.Join(ErrUnreachable, &net.OpError{Op: "dial", Err: &net.DNSError{Err: "no such host"}})}
	})
	if !errors.Is(err, ErrUnreachable) || tries != 1 {
		t.Errorf("an unknown name gave %v after %d tries", err, tries)
	}
}

func TestUntrustedCertificate(t *testing.T) {
	f := setUp(t)
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	f.client.Mirror = server.URL
	if err := f.save(); !strings.Contains(hint.Next(err), "clock") {
		t.Errorf("got %v; hint %q", err, hint.Next(err))
	}
}

func TestProxyIsUsed(t *testing.T) {
	f := setUp(t)
	// Only the lower-case spelling is exempt from proxies.
	f.client.Mirror = strings.Replace(f.site.URL, "127.0.0.1", "LOCALHOST", 1) + "/m/"
	if got, err := f.client.Get(t.Context(), fileURL); string(got) != "proxied /m/files.example/dir/a+b.img" {
		t.Errorf("got %.40q, %v", got, err)
	}
}

func TestCredentialsAreSentButNeverShownOrStored(t *testing.T) {
	f := setUp(t)
	f.serve(func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != "s3cret" || r.URL.Path != "/a" {
			panic(http.ErrAbortHandler)
		}
		_, _ = w.Write(f.data)
	})
	host := strings.Replace(f.client.Mirror, "//", "//s3cret-user:s3cret@", 1)
	cache := openCache(t, t.TempDir())
	if _, _, err := cache.Fetch(t.Context(), f.client, File{URL: host + "/a?sig=s3cret", Limit: 1 << 20}); err != nil {
		t.Fatal(err)
	}
	for _, address := range []string{host + "/b?sig=s3cret", host + "/%zz"} {
		_, _, err := cache.Fetch(t.Context(), f.client, File{URL: address, Limit: 1 << 20})
		if err == nil || strings.Contains(err.Error()+hint.Next(err), "s3cret") {
			t.Errorf("got %v", err)
		}
	}
	_ = filepath.WalkDir(cache.Dir(), func(path string, _ fs.DirEntry, _ error) error {
		if data, _ := os.ReadFile(path); strings.Contains(path+string(data), "s3cret") {
			t.Errorf("%s holds the credential", path)
		}
		return nil
	})
}

func TestSums(t *testing.T) {
	f := setUp(t)
	sum := sha(nil)
	f.site.Put(fileURL, fmt.Appendf(nil, "\ufeff%s  k3s\r\n# note\n%s *dist/a b.img\n%[1]s\nabc  short\n", sum.Hex(),
		strings.ToUpper(sum.Hex())))
	got, err := f.client.Sums(t.Context(), fileURL)
	if err != nil || len(got) != 3 || got["k3s"] != sum || got["a b.img"] != sum || got[""] != sum {
		t.Errorf("got %v, %v", got, err)
	}
	f.site.Fail("", site.HTML, 1)
	if _, err := f.client.Sums(t.Context(), fileURL); err == nil || !strings.Contains(err.Error(), "web page") {
		t.Errorf("got %v", err)
	}
	for _, bad := range []string{"", "sha512:" + sum.Hex(), "md5:" + sum.Hex(), sum.Hex()[2:], "../" + sum.Hex()[3:]} {
		if got, err := ParseSum(bad); err == nil {
			t.Errorf("ParseSum(%q) = %q", bad, got)
		}
	}
}
