//go:build !windows

package base

import "os"

func allowHoles(*os.File) {}
