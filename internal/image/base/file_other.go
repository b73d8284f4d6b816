//go:build !linux

package base

import "os"

// clone cannot be had here: macOS clones only to a name that does not exist yet.
func clone(_, _ *os.File) bool { return false }

func copyRange(_, _ *os.File, _, _ int64) int64 { return 0 }

func startWriteback(*os.File) {}

func widen(*os.File) {}
