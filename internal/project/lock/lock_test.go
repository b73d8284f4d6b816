package lock

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

const sample = header + `version: 1
key: SHA256:abc
cluster-id: "1234"
generation: 1
epoch: 2026-03-04T05:06:07Z
bases:
  debian-cloud/amd64:
    url: https://example.org/d.qcow2
    checksum: sha512:dd
  raspios-trixie/arm64:
    url: https://example.org/r.img.xz
    checksum: sha256:rr
k3s:
  asked: stable
  version: v1.36.4+k3s1
  assets:
    k3s: sha256:aa
    k3s-arm64: sha256:bb
`

func fileWith(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), FileName)
	if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

func load(t *testing.T, path string) *Lock {
	t.Helper()
	l, err := Load(path)
	if err != nil {
		t.Fatal(err)
	}
	return l
}

func save(t *testing.T, l *Lock) string {
	t.Helper()
	if err := l.Save(); err != nil {
		t.Fatal(err)
	}
	data, _ := os.ReadFile(l.Path())
	return string(data)
}

func TestFirstSave(t *testing.T) {
	dir := t.TempDir()
	l := load(t, filepath.Join(dir, FileName))
	if got := save(t, l); got != "" {
		t.Errorf("an empty lock was written:\n%s", got)
	}
	l.Key, l.ClusterID = "SHA256:abc", "1234"
	l.Stamp(time.Date(2026, 3, 4, 6, 6, 7, 99, time.FixedZone("", 3600)))
	l.Stamp(time.Now())
	l.Bases["raspios-trixie/arm64"] = Base{"https://example.org/r.img.xz", "sha256:rr"}
	l.Bases["debian-cloud/amd64"] = Base{"https://example.org/d.qcow2", "sha512:dd"}
	l.K3s = Release{"stable", "v1.36.4+k3s1", map[string]string{"k3s-arm64": "sha256:bb", "k3s": "sha256:aa"}}
	if got := save(t, l); got != sample {
		t.Errorf("got:\n%s\nwant:\n%s", got, sample)
	}
	if files, _ := os.ReadDir(dir); len(files) != 1 {
		t.Errorf("the directory holds %v", files)
	}
}

func TestFileAsWindowsSavesItIsReadAndLeftAlone(t *testing.T) {
	saved := "\ufeff" + strings.ReplaceAll(sample, "\n", "\r\n")
	l := load(t, fileWith(t, saved))
	if !same(l, load(t, fileWith(t, sample))) {
		t.Errorf("read as %+v", l)
	}
	l.Key = "SHA256:abc"
	if got := save(t, l); got != saved {
		t.Errorf("an unchanged lock was rewritten:\n%s", got)
	}
}

func TestBadLock(t *testing.T) {
	for content, want := range map[string]string{
		"version: 2\nbases: [new]\n": "has version 2",
		"version: 1\r\n<<<<<<< HEAD\r\nkey: a\r\n=======\r\nkey: b\r\n>>>>>>> x\r\n": "line 2 is a merge conflict",
		"":                             "no version",
		"version: 1\nkye: a\n":         "kye",
		"version: 1\ngeneration: -1\n": "generation",
		"{":                            "YAML",
	} {
		path := fileWith(t, content)
		_, err := Load(path)
		if hint.ExitCode(err) != 2 || hint.Next(err) == "" || !strings.Contains(err.Error(), want) ||
			!strings.Contains(err.Error(), path) {
			t.Errorf("%q: got %v, want %q with a hint", content, err, want)
		}
	}
}

func TestConcurrentBuildsKeepEachOthersPins(t *testing.T) {
	path := filepath.Join(t.TempDir(), FileName)
	locks := make([]*Lock, 8)
	for i := range locks {
		l := load(t, path)
		l.Key = "same"
		l.Stamp(time.Unix(int64(1e9+i), 0))
		l.Bases[fmt.Sprint("base", i)] = Base{Checksum: "sum"}
		l.K3s = Release{"stable", "v1", map[string]string{fmt.Sprint("asset", i): "sum"}}
		locks[i] = l
	}
	var group sync.WaitGroup
	for _, l := range locks {
		group.Go(func() {
			if err := l.Save(); err != nil {
				t.Error(err)
			}
		})
	}
	group.Wait()
	got := load(t, path)
	if len(got.Bases) != len(locks) || len(got.K3s.Assets) != len(locks) {
		t.Errorf("pins were lost: %+v", got)
	}
	for _, l := range locks {
		if !l.Epoch.Equal(got.Epoch) {
			t.Errorf("a build has epoch %v, and the file %v", l.Epoch, got.Epoch)
		}
	}
}

func TestConflictingChangesAreRefused(t *testing.T) {
	for name, change := range map[string]func(*Lock, string){
		"key":  func(l *Lock, v string) { l.Key = v },
		"id":   func(l *Lock, v string) { l.ClusterID = v },
		"base": func(l *Lock, v string) { l.Bases["x"] = Base{Checksum: v} },
		"k3s":  func(l *Lock, v string) { l.K3s = Release{Asked: v, Version: v} },
	} {
		path := fileWith(t, sample)
		first, second := load(t, path), load(t, path)
		change(first, "one")
		change(second, "two")
		want := save(t, first)
		err := second.Save()
		if got, _ := os.ReadFile(path); err == nil || string(got) != want {
			t.Errorf("%s: Save gave %v and left:\n%s", name, err, got)
		}
	}
}

func TestRemovalsAndNewVersionsSurviveAMerge(t *testing.T) {
	path := fileWith(t, sample)
	first, second := load(t, path), load(t, path)
	first.K3s = Release{"latest", "v2", map[string]string{"k3s": "new"}}
	first.Generation = 2
	save(t, first)
	delete(second.Bases, "debian-cloud/amd64")
	save(t, second)
	got := load(t, path)
	if len(got.Bases) != 1 || got.Generation != 2 || fmt.Sprint(got.K3s) != "{latest v2 map[k3s:new]}" {
		t.Errorf("merged to %+v", got)
	}
}

// A lock that is read can be saved, and is then the same.
func FuzzParse(f *testing.F) {
	f.Add([]byte(sample))
	f.Fuzz(func(t *testing.T, data []byte) {
		var l, again Lock
		if l.parse(data) != nil {
			return
		}
		saved, err := l.marshal()
		if err == nil {
			err = again.parse(saved)
		}
		if err != nil || !same(&l, &again) {
			t.Errorf("%+v is saved as %q, which is %+v: %v", l, saved, again, err)
		}
	})
}
