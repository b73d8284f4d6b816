package base

import (
	"context"
	"errors"
	"fmt"
	"html"
	"maps"
	"net/url"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/project/lock"
)

// maxReleases bounds the walk back past releases that lack the image: one still
// being uploaded, or those of the next version of the system.
const maxReleases = 24

var errNoImage = errors.New("lists no such image")

// newest finds the latest release of a named base. It goes by dated directories,
// not by a "latest" link, so that the URL stays good as a pin.
func newest(ctx context.Context, client *download.Client, named boards.Base) (lock.Base, error) {
	dirs := []string{named.Index}
	if named.Release != "" {
		names, err := list(ctx, client, named.Index)
		if err != nil {
			return lock.Base{}, err
		}
		dirs = nil
		for _, name := range matching(names, named.Release) {
			dirs = append(dirs, named.Index+name+"/")
		}
	}
	for _, dir := range dirs[:min(len(dirs), maxReleases)] {
		pin, err := imageAt(ctx, client, named, dir)
		if !errors.Is(err, errNoImage) && !errors.Is(err, download.ErrNotFound) {
			return pin, err
		}
	}
	return lock.Base{}, hint.With(fmt.Errorf("%s %w", named.Index, errNoImage),
		"a login page may be answering in the site's place, or the site has changed; give --base a URL or a file")
}

func imageAt(ctx context.Context, client *download.Client, named boards.Base, dir string) (lock.Base, error) {
	var names []string
	var sums map[string]download.Sum
	var err error
	if named.Sums == "" {
		names, err = list(ctx, client, dir)
	} else {
		sums, err = client.Sums(ctx, dir+named.Sums)
		names = slices.Collect(maps.Keys(sums))
	}
	if err != nil {
		return lock.Base{}, err
	}
	names = matching(names, named.File)
	if len(names) == 0 {
		return lock.Base{}, errNoImage
	}
	name := names[0]
	if named.Sums == "" {
		sums, err = client.Sums(ctx, dir+name+".sha256")
		if err != nil {
			return lock.Base{}, err
		}
	}
	sum := sumFor(sums, name)
	if sum == "" {
		return lock.Base{}, errNoImage
	}
	return lock.Base{URL: dir + name, Checksum: string(sum)}, nil
}

var link = regexp.MustCompile(`(?i)href=["']([^"'?#]+)["']`)

// list returns the last part of each link on a directory page.
func list(ctx context.Context, client *download.Client, dir string) ([]string, error) {
	page, err := client.Get(ctx, dir)
	if err != nil {
		return nil, err
	}
	var names []string
	for _, m := range link.FindAllSubmatch(page, -1) {
		if name, err := url.PathUnescape(html.UnescapeString(string(m[1]))); err == nil {
			names = append(names, path.Base(name))
		}
	}
	// Even an empty directory links to its parent.
	if len(names) == 0 {
		return nil, hint.With(fmt.Errorf("download %s: the page is not a directory listing", dir), download.PortalHint)
	}
	return names, nil
}

var number = regexp.MustCompile(`\d+`)

// matching returns the names that match the pattern whole, newest first.
func matching(names []string, pattern string) []string {
	whole := regexp.MustCompile("^(?:" + pattern + ")$")
	names = slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !whole.MatchString(name) })
	// Numbers are padded, so that 24.04.10 sorts after 24.04.9.
	sortable := func(name string) string {
		return number.ReplaceAllStringFunc(name, func(n string) string { return fmt.Sprintf("%020s", n) })
	}
	slices.SortFunc(names, func(a, b string) int { return strings.Compare(sortable(b), sortable(a)) })
	return slices.Compact(names)
}

// unpackCommands take the packed file and the raw one. The empty name is for a download that is raw already.
var unpackCommands = map[string]string{
	"": "cp %s %s", "xz": "xz -dc <%s >%s", "gzip": "gzip -dc <%s >%s", "zstd": "zstd -dc <%s >%s",
	"zip": "unzip -p %s '*.img' >%s", "qcow2": "qemu-img convert -O raw %s %s",
}

// RepairCommand returns a shell command that runs e2fsck on one partition, with no need for root, and the
// file that it leaves repaired. That is a raw copy, unless the base is a raw file of the user's.
//
// The partition is copied out and back, since e2fsck forgets its ?offset= option once it has replayed a journal.
func (b *Base) RepairCommand(offset, size int64) (command, repaired string) {
	quote := func(file string) string { return "'" + strings.ReplaceAll(file, "'", `'\''`) + "'" }
	file, _ := filepath.Abs(b.Path) // so that no name is taken for an option
	repaired = file
	if b.format != "" || b.Name != b.Path {
		repaired += ".repaired.img"
		if b.Name != b.Path { // the cache may be pruned
			repaired, _ = filepath.Abs(filepath.Base(repaired))
		}
		command = fmt.Sprintf(unpackCommands[b.format], quote(file), quote(repaired)) + " && "
	}
	block := int64(1 << 20)
	for offset%block != 0 {
		block /= 2
	}
	// e2fsck exits with 1 when it has changed something; the second run says whether all is well.
	return command + fmt.Sprintf("dd if=%[1]s of=%[2]s bs=%[3]d skip=%[4]d count=%[5]d && "+
		"(e2fsck -fy %[2]s || e2fsck -fy %[2]s) && dd if=%[2]s of=%[1]s bs=%[3]d seek=%[4]d conv=notrunc && rm %[2]s",
		quote(repaired), quote(repaired+".partition"), block, offset/block, (size+block-1)/block), repaired
}
