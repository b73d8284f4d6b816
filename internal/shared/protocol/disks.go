package protocol

import "time"

// OwnDataDisk is how Disk.Contents names a disk that holds a node of this cluster, in every release.
const OwnDataDisk = "a data disk of this cluster"

// Disk is one disk of a machine, as `claim` shows it.
type Disk struct {
	// Name is the kernel's, such as sda.
	Name string `json:"name"`
	// Path is under /dev/disk/by-id where the disk has such a name.
	Path   string `json:"path"`
	Model  string `json:"model,omitempty"`
	Serial string `json:"serial,omitempty"`
	Size   int64  `json:"size"`
	// Contents is "blank", or says what a claim would erase.
	Contents string `json:"contents"`
	// Refusal says why the disk cannot be claimed.
	Refusal string `json:"refusal,omitempty"`
	// Caution is what to know before claiming the disk. With one, `claim --all` passes it over.
	Caution string `json:"caution,omitempty"`
	// Fingerprint changes when the disk is replugged, or the signatures or the list of files on it change.
	Fingerprint string `json:"fingerprint"`
}

// Claim has a disk erased, provided that it is still the one that was shown.
type Claim struct {
	Disk        string `json:"disk"`
	Fingerprint string `json:"fingerprint"`
}

// The calls of `claim --move`. The first release would take a new field of Claim for a plain claim.
var (
	// ListReplacements is ListDisks with the refusals of MoveData.
	ListReplacements = Endpoint[None, []Disk]{"/v1/move/disks", operators}
	// MoveData erases a disk, drains the node, and returns when its data is on that disk.
	MoveData = Endpoint[Claim, Moved]{"/v1/move", operators}
)

// MoveTimeout allows for some terabytes over USB 2.
const MoveTimeout = 72 * time.Hour

// Moved is the outcome of MoveData.
type Moved struct {
	// Device is the new data disk, such as /dev/sdb.
	Device string `json:"device"`
	// Unmarked is set if the old disk could not be marked as replaced.
	Unmarked bool `json:"unmarked,omitempty"`
	// Aside is the directory that has the old data, where that was on the root filesystem.
	Aside string `json:"aside,omitempty"`
}
