//go:build linux

package main

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
)

// bootAgain begins the node's next boot, in this process. While the file /stays-down exists there is none.
func bootAgain(root string) error {
	if _, err := os.Stat(filepath.Join(root, "stays-down")); err == nil {
		return errors.New("the machine stays down")
	}
	fmt.Fprintln(os.Stderr, "labnode: booting again")
	self, err := os.Executable()
	if err := errors.Join(err, os.RemoveAll(filepath.Join(root, "run/prole")),
		os.RemoveAll(filepath.Join(root, "run/reboot-required")),
		os.WriteFile(filepath.Join(root, "proc/sys/kernel/random/boot_id"), []byte(rand.Text()), 0o644)); err != nil {
		return err
	}
	return syscall.Exec(self, os.Args, os.Environ())
}
