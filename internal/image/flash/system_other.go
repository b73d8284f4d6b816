//go:build !linux && !darwin

package flash

import (
	"errors"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// Supported returns an error where this program cannot write to disks.
func Supported() error {
	return hint.With(errors.New("flash works on Linux and macOS only"),
		`write the image with Raspberry Pi Imager (https://www.raspberrypi.com/software/): `+
			`choose "Use custom", and no customisation`)
}

// Removable and OpenImage refuse before either of these is called.

func thisSystem() system                    { return nil }
func openMedium(Disk, bool) (Medium, error) { return nil, Supported() }
