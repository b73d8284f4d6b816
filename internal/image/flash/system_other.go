//go:build !linux && !darwin

package flash

import (
	"context"
	"errors"
	"io/fs"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// Supported returns an error where this program cannot write to disks.
func Supported() error {
	return hint.With(errors.New("flash works on Linux and macOS only"),
		`write the image with Raspberry Pi Imager (https://www.raspberrypi.com/software/): choose "Use custom", and no customisation`)
}

type unsupported struct{}

func thisSystem() system                                  { return unsupported{} }
func openMedium(Disk, bool) (medium, error)               { return nil, Supported() }
func (unsupported) disks(context.Context) ([]Disk, error) { return nil, Supported() }

func (unsupported) describe(context.Context, string, fs.FileInfo) (Disk, error) {
	return Disk{}, Supported()
}
