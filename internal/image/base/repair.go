package base

import (
	"fmt"
	"path/filepath"
	"strings"
)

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
