package download

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/gofrs/flock"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/hint"
)

const (
	kindDownload = "download"
	lockPoll     = 50 * time.Millisecond

	dataName   = "data"
	recordName = "entry.json"
)

// Cache is a directory of files that are costly to get. Only its owner can read
// it, since an unpacked base may hold secrets.
//
// An entry is the directory KIND/ID, holding the file and a record of it. It has
// two locks under locks/: a shared one for every user, which keeps Prune away, and
// an exclusive one for its maker. Lock files are empty and are never removed,
// since that would let two processes each hold "the" lock.
type Cache struct {
	// Waiting, if set, is called before waiting for another process to make an entry.
	Waiting func(label string)

	dir  string
	mu   sync.Mutex
	held []*flock.Flock
}

// record describes an entry. Its own modification time is the entry's last use.
type record struct {
	Key   string `json:"key"`
	Label string `json:"label"`
	// Size and Modified are the file's when it was made, and show if it was changed since.
	Size     int64 `json:"size"`
	Modified int64 `json:"modified"`
}

// OpenCache returns the cache in dir, or for "" the user's own. Nothing is
// created before the first entry. Entries are safe from Prune until Close.
func OpenCache(dir string) (*Cache, error) {
	if dir == "" {
		// Go reads XDG_CACHE_HOME on some systems only.
		home, err := os.UserCacheDir()
		home = cmp.Or(os.Getenv("XDG_CACHE_HOME"), home)
		if home == "" {
			return nil, hint.With(fmt.Errorf("find the cache: %w", err), "set XDG_CACHE_HOME to a directory")
		}
		dir = filepath.Join(home, "prole-image")
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, fmt.Errorf("find the cache: %w", err)
	}
	return &Cache{dir: dir}, nil
}

func (c *Cache) Dir() string { return c.dir }

// Close releases the entries that were handed out.
func (c *Cache) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	var err error
	for _, l := range c.held {
		err = errors.Join(err, l.Unlock())
	}
	c.held = nil
	return err
}

// Entry returns the path of the file that kind and key name, which callers must
// not change. If it is missing, create is called, in one process at a time, to write
// it at a temporary path. Kind is a plain word; label is for List.
func (c *Cache) Entry(ctx context.Context, kind, key, label string, create func(path string) error) (string, error) {
	return c.entry(ctx, kind, key, label, func(part, _ string) error {
		if err := os.RemoveAll(part); err != nil {
			return err
		}
		err := create(part)
		if err != nil {
			_ = os.RemoveAll(part)
		}
		return err
	})
}

// Fetch returns the path and checksum of the file, downloading it unless the
// cache has its checksum.
func (c *Cache) Fetch(ctx context.Context, client *Client, file File) (string, Sum, error) {
	if file.Sum == "" {
		return c.fetchUnknown(ctx, client, file)
	}
	path, err := c.entry(ctx, kindDownload, string(file.Sum), Redact(file.URL), func(part, old string) error {
		// A cache that was copied has new times, but needs no network for that.
		if file.Sum.holds(old) {
			return os.Rename(old, part)
		}
		_, err := client.fetch(ctx, file, part)
		return err
	})
	return path, file.Sum, err
}

// fetchUnknown downloads under the URL's name, then files the result under its checksum.
func (c *Cache) fetchUnknown(ctx context.Context, client *Client, file File) (string, Sum, error) {
	label := Redact(file.URL)
	s := c.slot(kindDownload, file.URL)
	maker, err := c.claim(ctx, s, label)
	if err != nil {
		return "", "", err
	}
	defer maker.Close()
	if err := s.describe(record{Label: label}); err != nil {
		return "", "", c.failed(err)
	}
	defer s.dropIfEmpty()
	fetched := s.data() + partSuffix
	sum, err := client.fetch(ctx, file, fetched)
	if err != nil {
		return "", "", err
	}
	defer os.Remove(fetched)
	path, err := c.Entry(ctx, kindDownload, string(sum), label, func(to string) error { return os.Rename(fetched, to) })
	return path, sum, err
}

// entry has create write part. That sees what earlier runs left: an unfinished part, and an old
// file that no longer matches its record.
func (c *Cache) entry(ctx context.Context, kind, key, label string,
	create func(part, old string) error) (string, error) {
	s := c.slot(kind, key)
	maker, err := c.claim(ctx, s, label)
	if err != nil {
		return "", err
	}
	defer maker.Close()
	if s.intact() {
		now := time.Now()
		_ = os.Chtimes(s.record(), now, now) // only Prune reads it
		return s.data(), nil
	}
	if err := s.describe(record{Key: key, Label: label}); err != nil {
		return "", c.failed(err)
	}
	defer s.dropIfEmpty()
	part := s.data() + partSuffix
	if err := create(part, s.data()); err != nil {
		return "", err
	}
	if err := publish(part, s.data(), 0o600); err != nil {
		_ = os.Remove(part)
		return "", c.failed(err)
	}
	info, err := os.Stat(s.data())
	if err == nil {
		err = s.describe(record{key, label, info.Size(), info.ModTime().Unix()})
	}
	if err != nil {
		return "", c.failed(err)
	}
	return s.data(), nil
}

// claim marks the entry as in use until Close, and returns its maker's lock.
func (c *Cache) claim(ctx context.Context, s slot, label string) (*flock.Flock, error) {
	if err := atomicfile.MkdirAll(c.dir, 0o700); err != nil {
		return nil, c.failed(err)
	}
	if err := os.MkdirAll(filepath.Dir(s.lock), 0o700); err != nil {
		return nil, c.failed(err)
	}
	user := s.userLock()
	if _, err := user.TryRLockContext(ctx, lockPoll); err != nil {
		return nil, c.failed(err)
	}
	c.mu.Lock()
	c.held = append(c.held, user)
	c.mu.Unlock()

	maker := newLock(s.lock + ".make")
	free, err := maker.TryLock()
	if err == nil && !free {
		if c.Waiting != nil && !s.intact() {
			c.Waiting(label)
		}
		_, err = maker.TryLockContext(ctx, lockPoll)
	}
	if err != nil {
		return nil, c.failed(err)
	}
	return maker, nil
}

func (c *Cache) failed(err error) error {
	err = fmt.Errorf("use the cache in %s: %w", c.dir, err)
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return hint.With(err, "make room or fix the permissions there, or set XDG_CACHE_HOME to another directory")
}

// slot is where one entry is kept.
type slot struct{ dir, lock string }

func (c *Cache) slot(kind, key string) slot {
	id := sha256.Sum256([]byte(key))
	return c.slotByID(kind, fmt.Sprintf("%x", id[:idBytes]))
}

const idBytes = 16

func (c *Cache) slotByID(kind, id string) slot {
	return slot{filepath.Join(c.dir, kind, id), filepath.Join(c.dir, "locks", kind+"-"+id)}
}

func (s slot) data() string           { return filepath.Join(s.dir, dataName) }
func (s slot) record() string         { return filepath.Join(s.dir, recordName) }
func (s slot) userLock() *flock.Flock { return newLock(s.lock + ".use") }

// newLock opens for writing, without which NFS grants no exclusive lock.
func newLock(path string) *flock.Flock { return flock.New(path, flock.SetFlag(os.O_CREATE|os.O_RDWR)) }

func (s slot) read() (r record, err error) {
	data, err := os.ReadFile(s.record())
	if err == nil {
		err = json.Unmarshal(data, &r)
	}
	return r, err
}

func (s slot) describe(r record) error {
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return err
	}
	_, err = atomicfile.Write(s.record(), data, 0o600)
	return err
}

func (s slot) intact() bool {
	r, recordErr := s.read()
	info, err := os.Stat(s.data())
	return recordErr == nil && err == nil && info.Size() == r.Size && info.ModTime().Unix() == r.Modified
}

// dropIfEmpty removes an entry of which only the record is left.
func (s slot) dropIfEmpty() {
	if files, err := os.ReadDir(s.dir); err == nil && len(files) == 1 && files[0].Name() == recordName {
		_ = os.RemoveAll(s.dir)
	}
}

type Item struct {
	Kind, Key, Label string
	// Size is the space that it takes on disk.
	Size int64
	Used time.Time
	// Partial is set for an entry that is being made, or whose making was cut short.
	Partial bool

	slot slot
}

func (c *Cache) List() ([]Item, error) {
	kinds, err := os.ReadDir(c.dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, c.failed(err)
	}
	var items []Item
	for _, kind := range kinds {
		if !kind.IsDir() {
			continue
		}
		entries, err := os.ReadDir(filepath.Join(c.dir, kind.Name()))
		if err != nil {
			return nil, c.failed(err)
		}
		for _, e := range entries {
			// What the cache did not make is neither listed nor pruned.
			if id, err := hex.DecodeString(e.Name()); err == nil && len(id) == idBytes && e.IsDir() {
				items = append(items, c.slotByID(kind.Name(), e.Name()).item(kind.Name()))
			}
		}
	}
	slices.SortStableFunc(items, func(a, b Item) int {
		return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Label, b.Label))
	})
	return items, nil
}

// item reports what can be read, since another process may be changing the entry.
func (s slot) item(kind string) Item {
	r, _ := s.read()
	item := Item{Kind: kind, Key: r.Key, Label: r.Label, Partial: true, slot: s}
	files, _ := os.ReadDir(s.dir)
	for _, f := range files {
		info, err := f.Info()
		if err != nil {
			continue
		}
		item.Size += diskUsage(info)
		item.Partial = item.Partial && f.Name() != dataName
		if f.Name() != dataName && info.ModTime().After(item.Used) {
			item.Used = info.ModTime()
		}
	}
	return item
}

// Prune removes the entries that have not been used for the given time, or all
// for zero. Those that some process is using are left, and returned as busy.
func (c *Cache) Prune(unusedFor time.Duration) (removed, busy []Item, err error) {
	return c.remove(func(i Item) bool { return unusedFor == 0 || time.Since(i.Used) >= unusedFor })
}

// Supersede removes the entries that have this kind and label but another key,
// unless they are in use.
func (c *Cache) Supersede(kind, key, label string) error {
	_, _, err := c.remove(func(i Item) bool { return i.Kind == kind && i.Label == label && i.Key != key })
	return err
}

func (c *Cache) remove(unwanted func(Item) bool) (removed, busy []Item, err error) {
	items, err := c.List()
	if err != nil {
		return nil, nil, err
	}
	for _, item := range items {
		if !unwanted(item) {
			continue
		}
		gone, err := item.slot.remove()
		switch {
		case err != nil:
			return removed, busy, c.failed(err)
		case gone:
			removed = append(removed, item)
		default:
			busy = append(busy, item)
		}
	}
	return removed, busy, nil
}

func (s slot) remove() (gone bool, err error) {
	if err := os.MkdirAll(filepath.Dir(s.lock), 0o700); err != nil {
		return false, err
	}
	l := s.userLock()
	if free, err := l.TryLock(); err != nil || !free {
		return false, err
	}
	defer l.Close()
	return true, os.RemoveAll(s.dir)
}
