package k3s

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"
	"slices"

	"github.com/prole-image/prole-image/internal/node/k3s/rpc"
)

// The fields and the kinds of record in etcd's write-ahead log, from its record.proto and raft.proto.
// The format is the same in every etcd 3.
const (
	recordKind, recordCRC, recordData = 1, 2, 3
	entryTerm, entryIndex             = 2, 3
	snapshotIndex, snapshotTerm       = 1, 2
	stateTerm, stateVote, stateCommit = 1, 2, 3

	entryRecord, stateRecord, crcRecord, snapshotRecord = 2, 3, 4, 5
)

const (
	// maxRecord is well above the largest request that etcd takes.
	maxRecord = 32 << 20
	// A record follows its length, whose top byte says how much padding aligns the next.
	lengthBits, alignment, padded = 56, 8, 0x80
)

var (
	// errDamaged is left to etcd, which refuses such a log.
	errDamaged = errors.New("a record is damaged")
	// errTorn is a record that a power cut has left half written, so no client was told of it. etcd cuts it off.
	errTorn = fmt.Errorf("%w, or was never finished", errDamaged)
)

// wal is the end of the log.
type wal struct {
	// term and index are those of the last entry, and state is Raft's last record of what is committed.
	term, index int64
	state       rpc.Message
	// The next record belongs in file at offset, and goes on from crc.
	file   string
	offset int64
	crc    uint32
	// damaged is true if what follows is neither nothing nor a torn record.
	damaged bool
}

// LastEntry reads from the disk how far this member has come. etcd need not run.
func (e Etcd) LastEntry() (term, index int64, _ error) {
	w, err := e.readWAL()
	return w.term, w.index, err
}

func (e Etcd) readWAL() (w wal, err error) {
	dir := e.in.path(serverDir, "db/etcd/member/wal")
	names, _ := fs.Glob(os.DirFS(dir), "*.wal") // the pattern is valid
	// The newest file may have no entry yet.
	for _, name := range names[max(0, len(names)-2):] {
		w.file = dir + "/" + name
		err = w.read()
		if errors.Is(err, errDamaged) && name == names[len(names)-1] {
			w.damaged = !errors.Is(err, errTorn)
		} else if err != nil {
			return w, fmt.Errorf("read etcd's log %s: %w", e.in.asArgument(w.file), err)
		}
	}
	return w, nil
}

func (w *wal) read() error {
	f, err := os.Open(w.file)
	if err != nil {
		return err
	}
	defer f.Close()
	r := bufio.NewReaderSize(f, 64<<10)
	var buffer []byte
	for w.offset = 0; ; {
		var length uint64
		err := binary.Read(r, binary.LittleEndian, &length)
		size, padding := length&(1<<lengthBits-1), length>>lengthBits%alignment
		switch {
		case errors.Is(err, io.EOF), err == nil && length == 0: // etcd allocates a file ahead
			return nil
		case err == nil && size > maxRecord:
			return errDamaged
		case err == nil:
			buffer = slices.Grow(buffer[:0], int(size+padding))[:size+padding]
			_, err = io.ReadFull(r, buffer)
		}
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return errTorn
		} else if err != nil {
			return err
		}
		if err := w.take(buffer[:size]); err != nil && hasEmptySector(buffer, w.offset+alignment) {
			return errTorn
		} else if err != nil {
			return err
		}
		w.offset += int64(alignment + len(buffer))
	}
}

// hasEmptySector is how etcd tells a torn record: a part that lies in one sector of the file is still all zeros.
func hasEmptySector(record []byte, offset int64) bool {
	const sector = 512
	for len(record) > 0 {
		n := min(len(record), int(sector-offset%sector))
		if bytes.Count(record[:n], []byte{0}) == n {
			return true
		}
		record, offset = record[n:], offset+int64(n)
	}
	return false
}

func (w *wal) take(record rpc.Message) error {
	kind, crc, data := record.Int(recordKind), uint32(record.Int(recordCRC)), record.Get(recordData)
	if kind != crcRecord && crc != w.crcWith(data) {
		return errDamaged
	}
	w.crc = crc
	switch {
	// A new leader's entry may take the place of several, so the last that was written ends the log.
	case kind == entryRecord:
		w.term, w.index = data.Int(entryTerm), data.Int(entryIndex)
	// A member that was far behind has been sent a snapshot in place of entries.
	case kind == snapshotRecord && data.Int(snapshotIndex) > w.index:
		w.term, w.index = data.Int(snapshotTerm), data.Int(snapshotIndex)
	case kind == stateRecord:
		w.state = slices.Clone(data)
	}
	return nil
}

func (w *wal) crcWith(data []byte) uint32 {
	return crc32.Update(w.crc, crc32.MakeTable(crc32.Castagnoli), data)
}

// commitAll marks every entry as committed, as this member would on becoming the leader. A reset drops those that
// are not, and etcd records a commit only with the next entry: after a power cut, the last write that a client was told
// of would be lost. Older releases of etcd then also fail to drop the other members (etcd#20009).
func (w *wal) commitAll() error {
	if w.damaged || w.state.Int(stateCommit) >= w.index {
		return nil
	}
	state := rpc.Message{}.WithInt(stateTerm, max(w.term, w.state.Int(stateTerm))).
		WithInt(stateVote, w.state.Int(stateVote)).WithInt(stateCommit, w.index)
	record := rpc.Message{}.WithInt(recordKind, stateRecord).WithInt(recordCRC, int64(w.crcWith(state))).
		With(recordData, string(state))
	length, padding := uint64(len(record)), -len(record)&(alignment-1)
	if padding > 0 {
		length |= uint64(padded|padding) << lengthBits
	}
	f, err := os.OpenFile(w.file, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	framed := slices.Concat(binary.LittleEndian.AppendUint64(nil, length), record, make([]byte, padding))
	_, err = f.WriteAt(framed, w.offset)
	// What a power cut has left beyond the end must not follow the new record.
	return cmp.Or(err, f.Truncate(w.offset+int64(len(framed))), f.Sync(), f.Close())
}
