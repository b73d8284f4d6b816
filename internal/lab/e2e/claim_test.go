//go:build linux

package e2e

import (
	"os"
	"testing"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestOperateClaimsEveryWaitingDisk(t *testing.T) {
	s := newScene(t, "")
	one := s.Native("one", config.RoleAgent)
	two := s.Native("two", config.RoleAgent)
	member := s.Native("three", config.RoleAgent)
	one.Put("/disk-foreign", "exfat with 1 file, 1.0 kB: Setup.exe")
	two.Put("/disk-foreign", "ntfs with 1 file, 2.0 kB: Warranty.pdf")
	member.Put("/disk-pulled", "")
	one.Start(fast...)
	two.Start(fast...)
	member.Start(fast...)
	s.AwaitBlocked(one.Addr, reason.DataDiskChoice)
	s.AwaitBlocked(two.Addr, reason.DataDiskChoice)
	s.AwaitBlocked(member.Addr, reason.DataDiskMissing)
	me := newLaptop(t, s)

	wantContains(t, "the wait", me.run(1, "status", "--wait", "2", "--timeout", "10s"), "claim --all")
	wantContains(t, "the question", me.run(2, "claim", "--all"), "Setup.exe", "Warranty.pdf", "--yes")
	wantContains(t, "the disk", readFile(t, one.Path("/disk-foreign")), "Setup.exe")

	wantContains(t, "the claim", me.run(0, "claim", "--all", "--yes"), "data disk of one", "data disk of two")
	wantContains(t, "a second claim", me.run(1, "claim", "--all", "--yes"), "no machine waits")
	s.AwaitBlocked(one.Addr, reason.NoServer)
	s.AwaitBlocked(two.Addr, reason.NoServer)
	if _, err := os.Stat(two.Path("/disk-foreign")); err == nil {
		t.Error("the second disk was not erased")
	}
}
