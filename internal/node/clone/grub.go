//go:build linux

package clone

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path"
	"strings"

	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
)

// findBIOSGrub notes whether the source starts GRUB under a BIOS. Its core image may have the source's UUID
// compressed inside, as that of Debian's cloud image has, so the copy needs a new one.
func (j *Job) findBIOSGrub() error {
	source, err := os.Open(j.host.path(j.source.Path()))
	if err != nil {
		return err
	}
	defer source.Close()
	code := make([]byte, bootCodeSize)
	if _, err := io.ReadFull(source, code); err != nil {
		return err
	}
	if !bytes.Contains(code, []byte("GRUB")) || len(j.boot.GrubFiles) == 0 {
		return nil
	}
	_, noProgram := exec.LookPath("grub-install")
	_, noModules := os.Stat(j.host.path("/usr/lib/grub/i386-pc"))
	_, noUEFI := os.Stat(j.host.path("/sys/firmware/efi"))
	j.biosGrub = noProgram == nil && noModules == nil
	if !j.biosGrub && noUEFI != nil {
		return errors.New("the system cannot set GRUB up for a BIOS; add grub2-common and grub-pc-bin to packages")
	}
	return nil
}

// installGrub comes after the check of the copy, since it makes that boot.
func (j *Job) installGrub(ctx context.Context) error {
	if !j.biosGrub {
		return nil
	}
	const bootDir = "/boot"
	h, on := j.host, j.holding(bootDir)
	if err := j.mount(ctx, on); err != nil {
		return err
	}
	return h.run(ctx, "grub-install", "--target=i386-pc",
		"--boot-directory="+path.Join(on.dir, strings.TrimPrefix(bootDir, on.mountPoint)), h.path(j.target.Path()))
}

// holding returns the partition that a path of the system is on.
func (j *Job) holding(file string) *part {
	on := &j.parts[len(j.parts)-1]
	for i, p := range j.parts {
		if p.mountPoint != "" && blockdev.Within(file, p.mountPoint) && len(p.mountPoint) > len(on.mountPoint) {
			on = &j.parts[i]
		}
	}
	return on
}
