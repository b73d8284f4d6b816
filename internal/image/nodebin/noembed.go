//go:build !embednode

package nodebin

import "embed"

// embedded is empty, as it is after `go install`, which cannot build the binaries first.
var embedded embed.FS
