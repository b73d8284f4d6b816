// Package k3srelease finds, checks and fetches the files of a k3s release.
package k3srelease

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"path"
	"regexp"
	"strconv"

	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
)

const (
	channelsURL = "https://update.k3s.io/v1-release/channels/"
	releasesURL = "https://github.com/k3s-io/k3s/releases"

	// DefaultChannel is what "" asks for.
	DefaultChannel = "stable"
	maxAssetSize   = 2 << 30
)

// Kind is one of the files that a release has for each architecture.
type Kind int

const (
	Binary Kind = iota
	Airgap      // the archive of the container images that k3s itself runs
)

var binaryNames = map[string]string{"amd64": "k3s", "arm64": "k3s-arm64", "arm": "k3s-armhf"}

// IsChannel reports whether a text names a release channel.
var IsChannel = regexp.MustCompile(`^(stable|latest|testing|v\d+\.\d+(-testing)?)$`).MatchString

// Check returns a usage error unless asked is a version, a channel or "". It makes no request.
func Check(asked string) error {
	if asked == "" || IsChannel(asked) {
		return nil
	}
	_, err := ParseVersion(asked)
	return hint.Usage(hint.With(err, "%s (or name a channel: stable, latest, or one such as v1.36)", hint.Next(err)))
}

// Resolve returns the release that a version or a channel stands for; "" is the
// stable channel. Only a channel costs a request.
func Resolve(ctx context.Context, client *download.Client, asked string) (Version, error) {
	if err := Check(asked); err != nil {
		return Version{}, err
	}
	asked = cmp.Or(asked, DefaultChannel)
	if !IsChannel(asked) {
		return ParseVersion(asked)
	}
	to, err := client.Location(ctx, channelsURL+asked)
	if errors.Is(err, download.ErrNotFound) {
		err = hint.With(err, "use stable, or a channel that %s lists", channelsURL)
	}
	if err != nil {
		return Version{}, fmt.Errorf("resolve k3s channel %s: %w", asked, err)
	}
	v, err := ParseVersion(path.Base(to.Path))
	if err != nil {
		err = fmt.Errorf("resolve k3s channel %s: it leads to %s, which is not a release",
			asked, download.Redact(to.String()))
		return Version{}, hint.With(err, "a login page may be answering in the site's place; or name a version instead")
	}
	return v, nil
}

type Asset struct {
	Version Version
	Name    string
	URL     string
	Sum     download.Sum

	kind Kind
}

// NewAsset returns a file whose checksum is known already, without any request.
func NewAsset(v Version, arch string, kind Kind, sum string) (Asset, error) {
	a, err := locate(v, arch, kind)
	if err != nil {
		return Asset{}, err
	}
	a.Sum, err = download.ParseSum(sum)
	if err != nil {
		return Asset{}, fmt.Errorf("checksum of %s: %w", a.Name, err)
	}
	return a, nil
}

// Lookup returns a file with the checksum that the release publishes for it.
func Lookup(ctx context.Context, client *download.Client, v Version, arch string, kind Kind) (Asset, error) {
	a, err := locate(v, arch, kind)
	if err != nil {
		return Asset{}, err
	}
	list := "sha256sum-" + arch + ".txt"
	sums, err := client.Sums(ctx, assetURL(v, list))
	if errors.Is(err, download.ErrNotFound) {
		err = hint.With(err, "choose a version from %s", releasesURL)
	}
	if err != nil {
		return Asset{}, fmt.Errorf("find k3s %s for %s: %w", v, arch, err)
	}
	a.Sum = sums[a.Name]
	if a.Sum == "" {
		err := fmt.Errorf("find k3s %s for %s: %s has no checksum for %s", v, arch, list, a.Name)
		return Asset{}, hint.With(err, "choose another version, or use a local file")
	}
	return a, nil
}

func AssetName(arch string, kind Kind) string {
	if kind == Airgap {
		return "k3s-airgap-images-" + arch + ".tar.zst"
	}
	return binaryNames[arch]
}

func locate(v Version, arch string, kind Kind) (Asset, error) {
	if binaryNames[arch] == "" {
		return Asset{}, fmt.Errorf("k3s is released for amd64, arm64 and arm, not for %q", arch)
	}
	name := AssetName(arch, kind)
	return Asset{Version: v, Name: name, URL: assetURL(v, name), kind: kind}, nil
}

func assetURL(v Version, name string) string {
	return releasesURL + "/download/" + url.QueryEscape(v.String()) + "/" + name
}

// SHA256 returns the checksum in hexadecimal.
func (a Asset) SHA256() string { return a.Sum.Hex() }

// Cached returns the file's path in the cache, downloading it if need be.
func (a Asset) Cached(ctx context.Context, client *download.Client, cache *download.Cache) (string, error) {
	path, _, err := cache.Fetch(ctx, client, a.file())
	return path, err
}

// Save makes dest hold the file, whole and checked or not at all. A binary is made executable.
func (a Asset) Save(ctx context.Context, client *download.Client, dest string) error {
	perm := fs.FileMode(0o644)
	if a.kind == Binary {
		perm = 0o755
	}
	return client.Save(ctx, a.file(), dest, perm)
}

func (a Asset) file() download.File {
	return download.File{URL: a.URL, Sum: a.Sum, Limit: maxAssetSize}
}

// Arch returns the architecture of a Linux executable: amd64, arm64 or arm.
func Arch(r io.ReaderAt) (string, error) {
	const (
		classAt, orderAt, machineAt = 4, 5, 18
		class32, class64            = 1, 2
		littleEndian                = 1
	)
	var buf [64]byte
	n, err := r.ReadAt(buf[:], 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return "", err
	}
	head := buf[:n]
	if n < len(buf) || string(head[:4]) != "\x7fELF" {
		return "", fmt.Errorf("it is %s, not a Linux executable", describe(head))
	}
	if head[orderAt] != littleEndian {
		return "", errors.New("it is a big-endian executable, not one for amd64, arm64 or arm")
	}
	class, machine := head[classAt], binary.LittleEndian.Uint16(head[machineAt:])
	switch {
	case machine == 62 && class == class64:
		return "amd64", nil
	case machine == 183 && class == class64:
		return "arm64", nil
	case machine == 40 && class == class32:
		return "arm", nil
	}
	name, known := map[uint16]string{3: "32-bit x86", 21: "PowerPC", 243: "RISC-V"}[machine]
	if !known {
		name = fmt.Sprintf("ELF machine %d, class %d", machine, class)
	}
	return "", fmt.Errorf("it is an executable for %s, not for amd64, arm64 or arm", name)
}

func describe(head []byte) string {
	switch {
	case len(head) == 0:
		return "empty"
	case download.IsHTML(head):
		return "a web page"
	case len(head) > 1 && string(head[:2]) == "#!":
		return "a script"
	}
	return "some other kind of file"
}

// Version is a k3s release, such as v1.36.4+k3s1 or v1.37.0-rc2+k3s1.
type Version struct {
	Major, Minor, Patch int
	// RC numbers a release candidate; it is 0 for a final release.
	RC int
	// Revision is the number after "+k3s".
	Revision int
}

var versionPattern = regexp.MustCompile(`^v?(\d{1,4})\.(\d{1,4})\.(\d{1,4})(?:-rc([1-9]\d{0,3}))?[+-]k3s(\d{1,4})$`)

// ParseVersion reads a release name. It also takes one without the "v", and one
// with "-k3s" as in the tags of container images.
func ParseVersion(text string) (Version, error) {
	m := versionPattern.FindStringSubmatch(text)
	if m == nil {
		err := fmt.Errorf("%q is not a k3s version", text)
		if m := versionPattern.FindStringSubmatch(text + "+k3s1"); m != nil {
			return Version{}, hint.With(err, "did you mean %s?", versionOf(m))
		}
		return Version{}, hint.With(err, "a version looks like v1.36.4+k3s1")
	}
	return versionOf(m), nil
}

func versionOf(match []string) Version {
	var v Version
	for i, field := range []*int{&v.Major, &v.Minor, &v.Patch, &v.RC, &v.Revision} {
		*field, _ = strconv.Atoi(match[i+1]) // digits, or empty for no candidate
	}
	return v
}

func (v Version) String() string {
	candidate := ""
	if v.RC > 0 {
		candidate = fmt.Sprintf("-rc%d", v.RC)
	}
	return fmt.Sprintf("v%d.%d.%d%s+k3s%d", v.Major, v.Minor, v.Patch, candidate, v.Revision)
}

// Compare returns -1, 0 or 1 as v is older than, the same as or newer than w.
// Unlike semantic versioning it counts the revision, each of which has its own candidates.
func (v Version) Compare(w Version) int {
	// Less one and unsigned, a final release's 0 comes after every candidate.
	return cmp.Or(cmp.Compare(v.Major, w.Major), cmp.Compare(v.Minor, w.Minor), cmp.Compare(v.Patch, w.Patch),
		cmp.Compare(v.Revision, w.Revision), cmp.Compare(uint(v.RC-1), uint(w.RC-1)))
}
