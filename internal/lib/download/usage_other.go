//go:build !unix

package download

import "io/fs"

func diskUsage(info fs.FileInfo) int64 { return info.Size() }
