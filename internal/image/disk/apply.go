package disk

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"time"

	"github.com/prole-image/prole-image/internal/image/ext4"
	"github.com/prole-image/prole-image/internal/image/fat"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/sparse"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// Apply makes the changes in order, each on the filesystem that its path leads
// to, and stamps them with now. Root grows, with its partition and the file,
// if they would leave it too full to boot. Apply does not sync the file, and
// after an error the image is fit only to be thrown away.
func (im *Image) Apply(ctx context.Context, changes []plan.Change, now time.Time) error {
	for i, c := range changes {
		if err := ctx.Err(); err != nil {
			return err
		}
		v, err := im.change(ctx, c, now)
		for try := 0; try < maxGrowths && v == im.root && errors.Is(err, ext4.ErrNoSpace); try++ {
			err = im.growFor(changes[i:], now)
			if err == nil {
				_, err = im.change(ctx, c, now)
			}
		}
		if errors.Is(err, fat.ErrNoSpace) || v != im.root && errors.Is(err, ext4.ErrNoSpace) {
			err = hint.With(err, "only the root partition can grow; put large files outside %s", v.Mount)
		}
		if err != nil {
			return fmt.Errorf("%s %s in the image: %w", c.Op, c.Path, err)
		}
	}
	if err := im.keepHeadroom(now); err != nil {
		return err
	}
	for _, v := range im.volumes {
		if v.editor == nil {
			continue
		}
		if err := v.editor.Flush(); err != nil {
			return fmt.Errorf("finish partition %d of the image: %w", v.Number, err)
		}
		v.editor = nil
	}
	return nil
}

// destination returns the name in the tree at which a change lands.
func (im *Image) destination(c plan.Change) (string, error) {
	if !path.IsAbs(c.Path) {
		return "", errors.New("the path is not absolute")
	}
	name, err := tree{im}.resolve(path.Clean(c.Path)[1:], false)
	return name, hint.Cause(err)
}

func (im *Image) change(ctx context.Context, c plan.Change, now time.Time) (*volume, error) {
	name, err := im.destination(c)
	if err != nil {
		return nil, err
	}
	for _, v := range im.volumes {
		if _, ok := v.holds(name); ok && v.files() == nil {
			return nil, unfit("%s is on partition %d, whose filesystem (%s) cannot be edited",
				v.Mount, v.Number, v.Type)
		}
	}
	v, inner := tree{im}.locate(name)
	if inner == "." && c.Op != plan.OpMkdir {
		return nil, errors.New("it is a mount point")
	}
	content, err := openContent(ctx, c)
	if err != nil {
		return nil, err
	}
	defer content.Close()
	if v.fat != nil {
		return v, hint.Cause(changeFAT(v.fat, inner, c, content, now))
	}
	if err := im.edit(v, now); err != nil {
		return nil, err
	}
	attr := ext4.Attr{Mode: c.Mode, UID: c.UID, GID: c.GID, ModTime: c.ModTime}
	switch c.Op {
	case plan.OpWrite:
		err = v.editor.WriteFile(inner, content, content.size, attr)
	case plan.OpSymlink:
		err = v.editor.Symlink(inner, c.Target)
	case plan.OpMkdir:
		err = v.editor.Mkdir(inner, attr)
	case plan.OpRemove:
		err = v.editor.Remove(inner)
	default:
		err = errors.ErrUnsupported
	}
	return v, hint.Cause(err)
}

// edit opens v for writing. Reads go through the editor from then on.
func (im *Image) edit(v *volume, now time.Time) error {
	if v.editor != nil {
		return nil
	}
	editor, err := ext4.Edit(im.file, v.Offset, v.Size, now)
	if err != nil {
		return fmt.Errorf("edit partition %d: %w", v.Number, err)
	}
	v.editor, v.ext4 = editor, editor.FS
	return nil
}

func changeFAT(f *fat.FS, name string, c plan.Change, content *content, now time.Time) error {
	switch {
	case c.Op == plan.OpRemove:
		return f.Remove(name)
	case c.Secret:
		return hint.With(errors.New("it is secret, and the path is on the FAT partition, which has no permissions"),
			"choose a path on the root filesystem")
	case c.Op == plan.OpSymlink:
		return errors.New("the path is on the FAT partition, which has no symlinks")
	case c.Op != plan.OpWrite && c.Op != plan.OpMkdir:
		return errors.ErrUnsupported
	case name == ".":
		return nil
	}
	if info, err := f.Lstat(name); err == nil && info.IsDir() != (c.Op == plan.OpMkdir) {
		if err := f.Remove(name); err != nil {
			return err
		}
	}
	for i := range len(name) {
		if name[i] == '/' {
			if err := f.Mkdir(name[:i], now); err != nil {
				return err
			}
		}
	}
	if c.Op == plan.OpMkdir {
		return f.Mkdir(name, now)
	}
	return f.WriteFile(name, content, content.size, cmp.Or(c.ModTime, now))
}

// content is what a change writes. Reading it fails once its context ends.
type content struct {
	io.ReadCloser
	ctx  context.Context
	size int64
}

func (c *content) Read(p []byte) (int, error) {
	if err := c.ctx.Err(); err != nil {
		return 0, err
	}
	return c.ReadCloser.Read(p)
}

func openContent(ctx context.Context, c plan.Change) (*content, error) {
	size, err := contentSize(c)
	if err != nil {
		return nil, err
	}
	if c.Source == "" {
		return &content{io.NopCloser(bytes.NewReader(c.Data)), ctx, size}, nil
	}
	f, err := os.Open(c.Source)
	return &content{f, ctx, size}, err
}

func contentSize(c plan.Change) (int64, error) {
	if c.Source == "" {
		return int64(len(c.Data)), nil
	}
	info, err := os.Stat(c.Source)
	if err != nil {
		return 0, err
	}
	if !info.Mode().IsRegular() {
		return 0, &fs.PathError{Op: "read", Path: c.Source, Err: errors.New("not a regular file")}
	}
	return info.Size(), nil
}

// swapHeader is the part of a swap partition that says what it is.
const swapHeader = 4096

// Wipe zeroes what no file holds: free blocks, spent journals and swap. In a base that
// has been used, they still have the content of deleted files and of earlier versions.
func (im *Image) Wipe(ctx context.Context) error {
	used, err := im.Used()
	if err != nil {
		return err
	}
	var stale []sparse.Range
	var done int64
	for _, r := range append(used, sparse.Range{Offset: im.size}) {
		stale, done = sparse.Extend(stale, done, r.Offset-done), r.End()
	}
	for _, v := range im.volumes {
		if v.Type == "swap" {
			stale = sparse.Extend(stale, v.Offset+swapHeader, v.Size-swapHeader)
		}
		if v.ext4 == nil {
			continue
		}
		journal, err := v.ext4.SpentJournal()
		if err != nil {
			return fmt.Errorf("map partition %d: %w", v.Number, err)
		}
		for _, r := range journal {
			stale = sparse.Extend(stale, v.Offset+r.Offset, r.Length)
		}
	}
	buf := make([]byte, mib/4)
	for _, r := range stale {
		for start, end := range sparse.Data(im.file, r.Offset, r.End()) {
			if err := im.zero(ctx, buf, start, end); err != nil {
				return err
			}
		}
	}
	return nil
}

// zero writes only where there is something else, so that holes stay.
func (im *Image) zero(ctx context.Context, buf []byte, start, end int64) error {
	for at := start; at < end && ctx.Err() == nil; at += int64(len(buf)) {
		p := buf[:min(int64(len(buf)), end-at)]
		if _, err := im.file.ReadAt(p, at); err != nil {
			return err
		}
		if sparse.IsZero(p) {
			continue
		}
		clear(p)
		if _, err := im.file.WriteAt(p, at); err != nil {
			return err
		}
	}
	return ctx.Err()
}
