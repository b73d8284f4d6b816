//go:build linux

package clone

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
)

// before names what the stick keeps of how it booted.
const before = "before-install"

// renamed returns a settings file with the copy's partitions in place of the source's.
func (j *Job) renamed(text string) string {
	for _, p := range j.parts {
		if p.mountPoint == "" {
			continue
		}
		for _, names := range [][2]string{
			{p.old.UUID, p.fresh.UUID}, {p.old.PartUUID, p.fresh.PartUUID}, {p.Node, "UUID=" + p.fresh.UUID},
			{"LABEL=" + p.old.Label, "UUID=" + p.fresh.UUID},
			{"search.fs_label " + p.old.Label, "search.fs_uuid " + p.fresh.UUID},
		} {
			if old := names[0]; old != "" && !strings.HasSuffix(old, "=") && !strings.HasSuffix(old, " ") {
				whole := regexp.MustCompile(`(^|[\s='"])` + regexp.QuoteMeta(old) + `($|[\s'"])`)
				text = whole.ReplaceAllString(text, "${1}"+names[1]+"${2}")
			}
		}
	}
	return text
}

// rename edits, on the copy, the files that may name a partition.
func (j *Job) rename(context.Context) error {
	root, bootsRoot := j.parts[len(j.parts)-1], false
	kinds := []string{".cfg", ".txt", "fstab", "grub", "raspi-firmware"}
	edit := func(file string, d fs.DirEntry, err error) error {
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		if err != nil || !d.Type().IsRegular() || !slices.Contains(kinds, cmp.Or(path.Ext(file), d.Name())) {
			return err
		}
		old, err := os.ReadFile(file)
		text := j.renamed(string(old))
		if err != nil || text == string(old) {
			return err
		}
		bootsRoot = bootsRoot || strings.Contains(text, "root=UUID="+root.fresh.UUID) ||
			strings.Contains(text, "root=PARTUUID="+root.fresh.PartUUID)
		return os.WriteFile(file, []byte(text), 0) // it exists, and keeps its mode
	}
	places := []string{root.dir + "/etc/fstab", root.dir + "/etc/default", root.dir + "/boot"}
	for _, p := range j.parts[:len(j.parts)-1] {
		if p.dir != "" {
			places = append(places, p.dir)
		}
	}
	for _, place := range places {
		if err := filepath.WalkDir(place, edit); err != nil {
			return err
		}
	}
	if !bootsRoot {
		return errors.New("no file of the boot loader names the root partition in a way that is known, " +
			"so the copy would not boot")
	}
	return nil
}

// handOver keeps the stick from ever running as this node again, since its copy of the node is now the older one.
func (j *Job) handOver(context.Context) error {
	if len(j.boot.CmdlineFiles) > 0 {
		return j.stepAside()
	}
	for _, file := range j.boot.GrubFiles {
		on := j.holding(file)
		old, err := os.ReadFile(j.host.path(file))
		if err == nil {
			_, err = atomicfile.Write(j.host.path(file+"."+before), old, 0o600)
		}
		if err != nil {
			return err
		}
		text := fmt.Sprintf(`# prole-image has moved this system to another disk. %[3]s.%[4]s is what was here.
if search --no-floppy --fs-uuid --set=root %[1]s; then
	configfile %[2]s
fi
echo "The disk that this system was installed on is missing."
`, on.fresh.UUID, path.Join("/", strings.TrimPrefix(file, on.mountPoint)), path.Base(file), before)
		if _, err := atomicfile.Write(j.host.path(file), []byte(text), 0o644); err != nil {
			return err
		}
	}
	return nil
}

// stepAside leaves a Pi's SD card with nothing to boot, so that the firmware goes on to the next disk. Chaining would
// pair the card's kernel with the disk's modules. A Pi 3 needs bootcode.bin to stay, to look at USB at all.
func (j *Job) stepAside() error {
	dir := j.host.path(j.boot.Dir)
	entries, err := os.ReadDir(dir)
	if err := errors.Join(err, atomicfile.MkdirAll(filepath.Join(dir, before), 0o755)); err != nil {
		return err
	}
	// The firmware passes over a card that lacks its own files, so those go first, in case the power fails.
	firmware := func(e os.DirEntry) bool { return strings.HasSuffix(strings.ToLower(e.Name()), ".elf") }
	first := slices.DeleteFunc(slices.Clone(entries), func(e os.DirEntry) bool { return !firmware(e) })
	for _, e := range slices.Concat(first, slices.DeleteFunc(entries, firmware)) {
		if e.Name() != before && !strings.EqualFold(e.Name(), "bootcode.bin") {
			if err := atomicfile.Rename(path.Join(dir, e.Name()), path.Join(dir, before, e.Name())); err != nil {
				return err
			}
		}
	}
	return nil
}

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
