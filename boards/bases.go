package boards

import (
	"fmt"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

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
