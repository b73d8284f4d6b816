package flash

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/image/disk"
	"github.com/prole-image/prole-image/internal/image/ext4"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// nameFile is the image's paths.Name. A build leaves it blank, which also shows that its node program reads it.
type nameFile struct {
	// sector starts with the file. It has no data if the image has no such file.
	sector patch
	// unfit is why a name would have no effect, or nil.
	unfit error
}

// findName takes every failure for a reason not to name, as any image can be flashed without a name.
func (im *Image) findName(partitions []disk.Partition) nameFile {
	const buildAgain = "build it again with this release, or leave out --name"
	n := nameFile{unfit: hint.With(errors.New("it has no node program that reads one"), buildAgain)}
	for _, p := range partitions {
		files, err := ext4.Open(im.data, p.Offset, p.Size)
		if err != nil {
			continue
		}
		place, err := files.Locate(strings.TrimPrefix(paths.Name, "/"))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		found := patch{p.Offset + place.Offset, make([]byte, sector)}
		if err == nil && place.Length != paths.NameSize {
			err = fmt.Errorf("its %s has been edited", paths.Name)
		}
		if err == nil {
			err = im.read(found.data, found.at)
		}
		if err != nil {
			return nameFile{unfit: hint.With(err, buildAgain)}
		}
		n = nameFile{sector: found}
		kept, _ := files.ReadDir(strings.TrimPrefix(paths.BootDiskDir, "/")) // a new image may lack it
		if slices.ContainsFunc(kept, func(e fs.DirEntry) bool { return !e.IsDir() }) {
			n.unfit = hint.With(errors.New("it is a copy of a node's boot disk, and that node has its name"),
				"flash an image that has never been booted, or leave out --name")
		}
		break
	}
	return n
}

// CheckNameable fails unless a machine that boots the image would take its Target's name.
func (im *Image) CheckNameable() error {
	if im.name.unfit != nil {
		return fmt.Errorf("%s cannot be given a name: %w", im.Path, im.name.unfit)
	}
	return nil
}

// with returns what gives a card this name. The empty one is written too,
// so that an image that was read from a named card does not hand its name on.
func (n nameFile) with(name string) []patch {
	if n.sector.data == nil {
		return nil
	}
	data := alignedCopy(n.sector.data)
	copy(data, fmt.Sprintf("%-*s\n", paths.NameSize-1, name))
	return []patch{{n.sector.at, data}}
}
