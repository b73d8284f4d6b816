// Package boards describes the machines that an image can be built for, and the
// vendor images that can be asked for by name. Both are data, in boards.yaml.
package boards

import (
	"bytes"
	_ "embed"
	"fmt"
	"slices"
	"strings"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// Boot is how a board finds its kernel and command line.
type Boot string

// The boot styles.
const (
	BootPi   Boot = "pi"   // the Raspberry Pi firmware: config.txt and cmdline.txt
	BootGRUB Boot = "grub" // GRUB, from BIOS or UEFI
)

// Board is one kind of machine.
type Board struct {
	Name        string `yaml:"name"`
	Description string `yaml:"description"`
	// Arch is the default userland: the first of Arches.
	Arch string `yaml:"-"`
	// Arches are the userlands that the board runs: amd64, arm64 or arm.
	Arches      []string `yaml:"arches"`
	Boot        Boot     `yaml:"boot"`
	DefaultBase string   `yaml:"default-base"`
	// KernelArgs go into the command line of every image.
	KernelArgs []string `yaml:"kernel-args"`
	// Filters are the config.txt sections, without brackets, that apply to some
	// model of the board. The first applies to every model.
	Filters []string `yaml:"filters"`
	// Kernel4K is the vendor's kernel with 4 KiB pages, where the default has larger ones.
	Kernel4K string `yaml:"kernel-4k"`
}

//go:embed boards.yaml
var source []byte

type catalogue struct {
	Boards []Board `yaml:"boards"`
	Bases  []Base  `yaml:"bases"`
}

// load parses afresh, so that no caller can change what another sees.
func load() catalogue {
	var c catalogue
	dec := yaml.NewDecoder(bytes.NewReader(source))
	dec.KnownFields(true)
	if err := dec.Decode(&c); err != nil {
		panic("boards.yaml: " + err.Error())
	}
	for i := range c.Boards {
		c.Boards[i].Arch = c.Boards[i].Arches[0]
	}
	return c
}

// All returns every board.
func All() []Board { return load().Boards }

// Lookup returns the board with this name. An unknown name is a usage error.
func Lookup(name string) (Board, error) {
	var names []string
	for _, b := range All() {
		if strings.EqualFold(b.Name, name) {
			return b, nil
		}
		names = append(names, b.Name)
	}
	err := fmt.Errorf("unknown board %q", name)
	return Board{}, hint.Usage(hint.With(err, "%sthe boards are %s", suggest(name, names), strings.Join(names, ", ")))
}

// Runs reports whether the board can run a userland of this architecture.
func (b Board) Runs(arch string) bool { return slices.Contains(b.Arches, arch) }

// suggest opens a hint with the name that shares most with the one typed, if any is near.
func suggest(typed string, names []string) string {
	typed = strings.ToLower(typed)
	best, bestScore := "", 0
	for _, name := range names {
		shared := commonLength(typed, name)
		if score := 4*shared - len(name); 3*shared >= 2*min(len(typed), len(name)) && shared > 1 && score > bestScore {
			best, bestScore = name, score
		}
	}
	if best == "" {
		return ""
	}
	return fmt.Sprintf("did you mean %s? ", best)
}

// commonLength is the length of the longest common subsequence, which unlike an
// edit distance takes "raspberrypi4" to be near "rpi4".
func commonLength(a, b string) int {
	row := make([]int, len(b)+1)
	for i := range len(a) {
		diagonal := 0
		for j := range len(b) {
			above := row[j+1]
			if a[i] == b[j] {
				row[j+1] = diagonal + 1
			} else {
				row[j+1] = max(above, row[j])
			}
			diagonal = above
		}
	}
	return row[len(b)]
}

// Base is a vendor image that can be asked for by name, and where its newest
// release is found. One name may stand for a different image on each boot style.
type Base struct {
	Name        string `yaml:"name"`
	Description string `yaml:"description"`
	Boot        Boot   `yaml:"boot"`
	Arch        string `yaml:"arch"`
	// Index is the URL of a directory, ending in a slash.
	Index string `yaml:"index"`
	// Release matches the whole name of each dated directory that Index lists.
	// Without it the image is in Index itself.
	Release string `yaml:"release"`
	// File matches the whole name of the image.
	File string `yaml:"file"`
	// Sums is the checksum list beside the image. Without it the directory is
	// listed, and the checksum is in a file named as the image with ".sha256" added.
	Sums string `yaml:"sums"`
}

// Bases returns the named bases that the board can boot.
func (b Board) Bases() []Base {
	var fit []Base
	for _, base := range load().Bases {
		if base.Boot == b.Boot && b.Runs(base.Arch) {
			fit = append(fit, base)
		}
	}
	return fit
}

// Base returns the board's base with this name. An unknown name is a usage error.
func (b Board) Base(name string) (Base, error) {
	var names []string
	for _, base := range b.Bases() {
		if base.Name == name {
			return base, nil
		}
		names = append(names, base.Name)
	}
	err := fmt.Errorf("base %q is neither a file nor a named base for %s", name, b.Name)
	return Base{}, hint.Usage(hint.With(err, "%s--base takes a file, a URL, debian, or one of %s",
		suggest(name, names), strings.Join(names, ", ")))
}
