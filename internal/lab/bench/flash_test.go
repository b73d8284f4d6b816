//go:build linux && e2e

package bench

import (
	"fmt"
	"testing"

	"github.com/prole-image/prole-image/internal/image/flash/flashtest"
	"github.com/prole-image/prole-image/internal/lab/labtest"
)

// BenchmarkFlash gives both tools the same image and the same loop device. That
// uses direct I/O, so that like a card it has no cache in this computer's memory.
func BenchmarkFlash(b *testing.B) {
	labtest.Tool(b, "bmaptool")
	dir := workspace(b)
	card := flashtest.Loop(b, flashtest.Noise(b, 4096*mib), "--direct-io=on")
	// Left as it is, the card would need no writing by flash.
	otherData := fmt.Sprintf("dd if=%s of=%s bs=8M oflag=direct", flashtest.Noise(b, cardSize), card)
	for _, image := range []string{"flash.img", "flash.img.zst", "flash.img.xz"} {
		b.Run(image, func(b *testing.B) {
			shell(b, dir, build("base.img")+" -o "+image)
			bmaptool := fmt.Sprintf("exec bmaptool copy --no-verify --bmap %[1]s.bmap %[1]s %[2]s", image, card)
			flash := fmt.Sprintf("exec ./prole-image flash --yes %s %s", image, card)
			race(b, dir, rounds, []contender{
				{name: "bmaptool", script: bmaptool, before: otherData},
				{name: "flash --no-verify", script: flash + " --no-verify", peer: "bmaptool", before: otherData},
				{name: "flash", script: flash, peer: "flash --no-verify", before: otherData},
			})
		})
	}
}
