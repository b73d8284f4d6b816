package k3s

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/node/k3s/rpc"
)

func TestEntriesBeforeATornRecordAreCommitted(t *testing.T) {
	var log []byte
	var written wal
	for index := int64(1); index <= 3; index++ {
		entry := rpc.Message{}.WithInt(entryTerm, 1).WithInt(entryIndex, index).With(4, strings.Repeat("x", 2000))
		written.crc = written.crcWith(entry)
		record := rpc.Message{}.WithInt(recordKind, entryRecord).WithInt(recordCRC, int64(written.crc)).
			With(recordData, string(entry))
		padding := -len(record) & (alignment - 1)
		log = binary.LittleEndian.AppendUint64(log, uint64(len(record))|uint64(padded|padding)<<lengthBits)
		log = slices.Concat(log, record, make([]byte, padding))
	}
	for name, c := range map[string]struct {
		log    []byte
		commit int64
	}{
		"whole":     {log, 3},
		"cut short": {log[:len(log)-100], 2},
		"torn":      {slices.Concat(log[:5120], make([]byte, 4096)), 2},
		"damaged":   {slices.Concat(log[:3000], []byte("y"), log[3001:]), 0}, // to cut it off would lose the third
	} {
		e := Install{Root: t.TempDir()}.Etcd()
		file := e.in.path(serverDir, "db/etcd/member/wal/0.wal")
		if err := os.MkdirAll(filepath.Dir(file), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(file, c.log, 0o600); err != nil {
			t.Fatal(err)
		}
		before, err := e.readWAL()
		if err == nil {
			err = before.commitAll()
		}
		if after, _ := e.readWAL(); err != nil || after.state.Int(stateCommit) != c.commit {
			t.Errorf("%s: the log ends as %+v, want the commit %d: %v", name, after, c.commit, err)
		}
	}
}
