package download

import (
	"cmp"
	"encoding/hex"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// Item is one entry of the cache.
type Item struct {
	Kind, Key, Label string
	// Size is the space that it takes on disk.
	Size int64
	Used time.Time
	// Partial is set for an entry that is being made, or whose making was cut short.
	Partial bool

	slot slot
}

// List returns every entry, by kind and label.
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
