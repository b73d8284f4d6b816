package ext4

import (
	"fmt"
	"strings"
)

// feature is one bit of the superblock's three adjacent feature words.
type feature int

const (
	compat feature = 32 * iota
	incompat
	roCompat
	featureCount
)

const (
	resizeInode   = compat + 4
	dirIndex      = compat + 5
	sparseSuper2  = compat + 9
	fileType      = incompat + 1
	needsRecovery = incompat + 2
	metaBG        = incompat + 4
	extents       = incompat + 6
	bit64         = incompat + 7
	csumSeed      = incompat + 13
	sparseSuper   = roCompat + 0
	largeFile     = roCompat + 1
	uninitBG      = roCompat + 4
	metadataCsum  = roCompat + 10
	orphanPresent = roCompat + 16
)

// support is how far this package can go with a feature.
type support int

const (
	unsupported support = iota
	readable
	editable
)

// features uses the names of mke2fs.
var features = map[feature]struct {
	name string
	support
}{
	compat + 0:    {"dir_prealloc", editable},
	compat + 2:    {"has_journal", editable},
	compat + 3:    {"ext_attr", editable},
	resizeInode:   {"resize_inode", editable},
	dirIndex:      {"dir_index", editable},
	sparseSuper2:  {"sparse_super2", editable},
	compat + 10:   {"fast_commit", editable},
	compat + 11:   {"stable_inodes", editable},
	compat + 12:   {"orphan_file", editable},
	incompat + 0:  {"compression", unsupported},
	fileType:      {"filetype", editable},
	needsRecovery: {"needs_recovery", readable},
	incompat + 3:  {"journal_dev", unsupported},
	metaBG:        {"meta_bg", editable},
	extents:       {"extent", editable},
	bit64:         {"64bit", editable},
	incompat + 8:  {"mmp", readable},
	incompat + 9:  {"flex_bg", editable},
	incompat + 10: {"ea_inode", readable},
	incompat + 12: {"dirdata", unsupported},
	csumSeed:      {"metadata_csum_seed", editable},
	incompat + 14: {"large_dir", readable},
	incompat + 15: {"inline_data", unsupported},
	incompat + 16: {"encrypt", readable},
	incompat + 17: {"casefold", readable},
	sparseSuper:   {"sparse_super", editable},
	largeFile:     {"large_file", editable},
	roCompat + 3:  {"huge_file", editable},
	uninitBG:      {"uninit_bg", editable},
	roCompat + 5:  {"dir_nlink", editable},
	roCompat + 6:  {"extra_isize", editable},
	roCompat + 8:  {"quota", readable},
	roCompat + 9:  {"bigalloc", unsupported},
	metadataCsum:  {"metadata_csum", editable},
	roCompat + 12: {"read-only", readable},
	roCompat + 13: {"project", readable},
	roCompat + 14: {"shared_blocks", readable},
	roCompat + 15: {"verity", readable},
	orphanPresent: {"orphan_present", readable},
}

func (f *FS) featureBits() bitmap { return f.super[0x5C:0x68] }

func (f *FS) has(x feature) bool { return f.featureBits().isSet(int64(x)) }

// refuseFeatures names every feature that is on and has less than the needed support.
func (f *FS) refuseFeatures(action string, need support) error {
	var names []string
	for x := range featureCount {
		if !f.has(x) {
			continue
		}
		about, known := features[x]
		if !known {
			about.name = fmt.Sprintf("FEATURE_%c%d", "CIR"[x/32], x%32)
			if x < incompat || x >= roCompat {
				about.support = readable // the format promises as much
			}
		}
		if about.support < need {
			names = append(names, about.name)
		}
	}
	if names != nil {
		return fmt.Errorf("cannot %s ext4 with the feature %s", action, strings.Join(names, ", "))
	}
	return nil
}
