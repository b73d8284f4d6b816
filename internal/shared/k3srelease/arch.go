package k3srelease

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/prole-image/prole-image/internal/lib/download"
)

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
