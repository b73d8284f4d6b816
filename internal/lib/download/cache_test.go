package download

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"time"
)

func openCache(t *testing.T, dir string) *Cache {
	t.Helper()
	c, err := OpenCache(dir)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func put(t *testing.T, c *Cache, key, text string) string {
	t.Helper()
	path, err := c.Entry(t.Context(), "test", key, "label of "+key, func(path string) error {
		return os.WriteFile(path, []byte(text), 0o644)
	})
	if err != nil {
		t.Fatal(err)
	}
	return path
}

func TestBuildsThatShareTheCacheDownloadOnce(t *testing.T) {
	f, dir := setUp(t), t.TempDir()
	var group sync.WaitGroup
	for range 6 {
		cache := openCache(t, dir)
		group.Go(func() {
			path, _, err := cache.Fetch(t.Context(), f.client, f.file)
			if got, _ := os.ReadFile(path); err != nil || !bytes.Equal(got, f.data) {
				t.Errorf("got %d bytes, %v", len(got), err)
			}
		})
	}
	group.Wait()
	if requests := f.site.Requests(); len(requests) != 1 {
		t.Errorf("requests were %v", requests)
	}
}

func TestFileIsFoundAgainByItsChecksum(t *testing.T) {
	f, cache := setUp(t), openCache(t, t.TempDir())
	path, sum, err := cache.Fetch(t.Context(), f.client, File{URL: fileURL, Limit: 1 << 20})
	if err != nil || sum != f.file.Sum {
		t.Fatalf("got %s, %v", sum, err)
	}
	refetch := func(why string, wantRequests int) {
		t.Helper()
		if err := os.Chtimes(path, time.Time{}, time.Unix(1e9+int64(wantRequests), 0)); err != nil {
			t.Fatal(err)
		}
		again, _, err := cache.Fetch(t.Context(), f.client, f.file)
		got, _ := os.ReadFile(again)
		if err != nil || !bytes.Equal(got, f.data) || len(f.site.Requests()) != wantRequests {
			t.Errorf("%s: %v; requests were %v", why, err, f.site.Requests())
		}
	}
	refetch("with a new time", 1)
	if err := os.WriteFile(path, content(2), 0o600); err != nil {
		t.Fatal(err)
	}
	refetch("with new content", 2)
	if items, _ := cache.List(); len(items) != 1 || items[0].Label != fileURL || items[0].Partial ||
		items[0].Size < int64(len(f.data)) {
		t.Errorf("the cache holds %+v", items)
	}
}

func TestFailedEntryLeavesNothing(t *testing.T) {
	cache, fault := openCache(t, t.TempDir()), errors.New("fault")
	_, err := cache.Entry(t.Context(), "test", "a", "", func(path string) error {
		return errors.Join(os.WriteFile(path, []byte("half"), 0o600), fault)
	})
	if items, _ := cache.List(); !errors.Is(err, fault) || len(items) > 0 {
		t.Errorf("got %v, and the cache holds %+v", err, items)
	}
	if got, _ := os.ReadFile(put(t, cache, "a", "whole")); string(got) != "whole" {
		t.Errorf("the next try gave %q", got)
	}
}

func TestWaitingForAnotherBuildCanBeCancelled(t *testing.T) {
	dir := t.TempDir()
	first, second := openCache(t, dir), openCache(t, dir)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	second.Waiting = func(string) { cancel() }
	_, err := first.Entry(t.Context(), "test", "a", "", func(string) error {
		_, err := second.Entry(ctx, "test", "a", "", func(string) error { return errors.New("made twice at once") })
		return err
	})
	if !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestPrune(t *testing.T) {
	dir := t.TempDir()
	done, running := openCache(t, dir), openCache(t, dir)
	long := time.Now().Add(-48 * time.Hour)
	for _, key := range []string{"old", "reused", "held"} {
		put(t, done, key, key)
		if err := os.Chtimes(done.slot("test", key).record(), long, long); err != nil {
			t.Fatal(err)
		}
	}
	put(t, done, "reused", "")
	held := put(t, running, "held", "")
	stranger := filepath.Join(dir, "test", "not ours")
	if err := errors.Join(done.Close(), os.Mkdir(stranger, 0o700)); err != nil {
		t.Fatal(err)
	}

	removed, busy, err := done.Prune(24 * time.Hour)
	if err != nil || len(removed) != 1 || removed[0].Key != "old" || len(busy) != 0 {
		t.Errorf("by age: removed %v, busy %v, %v", removed, busy, err)
	}
	removed, busy, err = done.Prune(0)
	if err != nil || len(removed) != 1 || removed[0].Key != "reused" || len(busy) != 1 {
		t.Errorf("all: removed %v, busy %v, %v", removed, busy, err)
	}
	for _, path := range []string{held, stranger} {
		if _, err := os.Stat(path); err != nil {
			t.Error(err)
		}
	}
}

func TestDefaultCacheIsPrivateAndMadeOnFirstUse(t *testing.T) {
	home := t.TempDir()
	t.Setenv("XDG_CACHE_HOME", home)
	cache := openCache(t, "")
	items, err := cache.List()
	if made, _ := os.ReadDir(home); err != nil || len(items)+len(made) > 0 {
		t.Errorf("listing gave %v, %v, and made %v", items, err, made)
	}
	put(t, cache, "../a", "secret")
	err = filepath.Walk(filepath.Join(home, "prole-image"), func(path string, info fs.FileInfo, err error) error {
		if err == nil && runtime.GOOS != "windows" && info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s has mode %v", path, info.Mode())
		}
		return err
	})
	if err != nil {
		t.Error(err)
	}
}
