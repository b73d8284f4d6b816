package k3s

import (
	"cmp"
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/node/k3s/rpc"
)

// threeEntries is a log whose entries each hold so many bytes.
func threeEntries(size int) (log []byte) {
	var written wal
	for index := int64(1); index <= 3; index++ {
		entry := rpc.Message{}.WithInt(entryTerm, 1).WithInt(entryIndex, index).With(4, strings.Repeat("x", size))
		written.crc = written.crcWith(entry)
		record := rpc.Message{}.WithInt(recordKind, entryRecord).WithInt(recordCRC, int64(written.crc)).
			With(recordData, string(entry))
		padding := -len(record) & (alignment - 1)
		log = binary.LittleEndian.AppendUint64(log, uint64(len(record))|uint64(padded|padding)<<lengthBits)
		log = slices.Concat(log, record, make([]byte, padding))
	}
	return log
}

func withLog(t *testing.T, log []byte) Etcd {
	e := Install{Root: t.TempDir()}.Etcd()
	file := e.in.path(serverDir, "db/etcd/member/wal/0.wal")
	if err := cmp.Or(os.MkdirAll(filepath.Dir(file), 0o700), os.WriteFile(file, log, 0o600)); err != nil {
		t.Fatal(err)
	}
	return e
}

func TestEntriesBeforeATornRecordAreCommitted(t *testing.T) {
	log := threeEntries(2000)
	for name, c := range map[string]struct {
		log    []byte
		commit int64
	}{
		"whole":     {log, 3},
		"cut short": {log[:len(log)-100], 2},
		"torn":      {slices.Concat(log[:5120], make([]byte, 4096)), 2},
		"damaged":   {slices.Concat(log[:3000], []byte("y"), log[3001:]), 0}, // to cut it off would lose the third
	} {
		e := withLog(t, c.log)
		before, err := e.readWAL()
		if err == nil {
			err = before.commitAll()
		}
		if after, _ := e.readWAL(); err != nil || after.state.Int(stateCommit) != c.commit {
			t.Errorf("%s: the log ends as %+v, want the commit %d: %v", name, after, c.commit, err)
		}
	}
}

// Whatever a log holds, committing it loses no entry.
func FuzzWAL(f *testing.F) {
	f.Add(threeEntries(1))
	f.Add(threeEntries(300))
	f.Fuzz(func(t *testing.T, log []byte) {
		e := withLog(t, log)
		before, err := e.readWAL()
		if err != nil {
			t.Fatal(err)
		}
		committed := before.commitAll()
		after, err := e.readWAL()
		if err := cmp.Or(committed, err); err != nil || after.term != before.term || after.index != before.index ||
			!after.damaged && after.state.Int(stateCommit) < after.index {
			t.Errorf("the log ended as %+v, and now as %+v: %v", before, after, err)
		}
	})
}
