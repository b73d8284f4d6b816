package paths

import "regexp"

// DataLabel matches the filesystem label that a node gives a disk that it formats.
var DataLabel = regexp.MustCompile(`^prole-[0-9a-f]{10}$`)
