//go:build embednode

package nodebin

import "embed"

//go:embed bin/prole-firstboot-amd64 bin/prole-firstboot-arm64 bin/prole-firstboot-arm
var embedded embed.FS
