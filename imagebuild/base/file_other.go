//go:build !linux

package base

import "os"

// clone cannot be had here: macOS clones only to a name that does not exist yet.
func clone(_, _ *os.File) bool { return false }

func startWriteback(*os.File) {}

func widen(*os.File) {}
