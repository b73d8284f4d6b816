package ext4

import "github.com/prole-image/prole-image/internal/lib/sparse"

var sbJournalInode = field{at: 0xE0, size: 4}

// Fault says why e2fsck must run before the filesystem is edited, or returns "".
func (f *FS) Fault() string {
	switch state := sbState.get(f.super); {
	case f.has(needsRecovery):
		return "has a journal that needs recovery"
	case state&stateErrors != 0:
		return "is marked as having errors"
	case state&stateClean == 0, f.has(orphanPresent), sbLastOrphan.get(f.super) != 0:
		return "was not cleanly unmounted"
	}
	return ""
}

// SpentJournal returns the journal behind its superblock, if it has nothing left to replay.
func (f *FS) SpentJournal() (spent []sparse.Range, err error) {
	n := sbJournalInode.get(f.super)
	if n == 0 || !f.Clean() {
		return nil, nil
	}
	in, err := f.inode(n)
	if err != nil {
		return nil, err
	}
	m, err := f.blockMap(in)
	if err != nil {
		return nil, err
	}
	for _, x := range m.extents {
		if x.logical == 0 {
			x.start, x.count = x.start+1, x.count-1
		}
		spent = sparse.Extend(spent, x.start*f.blockSize, x.count*f.blockSize)
	}
	return spent, nil
}
