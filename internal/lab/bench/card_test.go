//go:build linux && e2e

package bench

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/image/flash"
	"github.com/prole-image/prole-image/internal/image/flash/flashtest"
	"github.com/prole-image/prole-image/internal/lab/labtest"
)

// The card's rates are in bytes a second. A request costs what the class A1 allows: 1500 reads or 500 writes a second.
const (
	cardReads, cardWrites   = 90e6, 25e6
	readSetUp, writeSetUp   = time.Second / 1500, time.Second / 500
	cardSize, sectorSize    = 3072 * mib, 512
	writtenSectorsInSysStat = 6
)

// slowCard makes each request to a file last as long as it would on the card.
type slowCard struct {
	flash.Medium
	read, written int64
}

func lastAtLeast(start time.Time, setUp time.Duration, bytes int, rate float64) {
	time.Sleep(time.Until(start.Add(setUp + time.Duration(float64(bytes)/rate*float64(time.Second)))))
}

func (c *slowCard) ReadAt(p []byte, at int64) (int, error) {
	defer lastAtLeast(time.Now(), readSetUp, len(p), cardReads)
	c.read += int64(len(p))
	return c.Medium.ReadAt(p, at)
}

func (c *slowCard) WriteAt(p []byte, at int64) (int, error) {
	defer lastAtLeast(time.Now(), writeSetUp, len(p), cardWrites)
	c.written += int64(len(p))
	return c.Medium.WriteAt(p, at)
}

// The card has no cache. The file's stays, so that this computer's disk is no part of the time.
func (*slowCard) Sync() error   { return nil }
func (*slowCard) Forget() error { return nil }

// flashSlowly returns the seconds from opening the image to the end of the verification.
func flashSlowly(b *testing.B, what, path, file string, o flash.Options) float64 {
	start, card := time.Now(), &slowCard{}
	image, err := flash.OpenImage(b.Context(), path, nil)
	must(b, err)
	defer image.Close()
	targets, refusals := flash.OpenTargets(b.Context(), image, []string{file}, false)
	must(b, errors.Join(refusals...))
	defer targets[0].Close()
	targets[0].Wrap(func(m flash.Medium) flash.Medium { card.Medium = m; return card })
	must(b, flash.Write(b.Context(), image, targets, o)[0])
	seconds := time.Since(start).Seconds()
	fmt.Printf("%s: %.1f s, %d MiB read, %d MiB written\n", what, seconds, card.read/mib, card.written/mib)
	return seconds
}

// bmaptoolSeconds is the least that bmaptool could take on the card, which no other process can use: what the kernel
// counts of its writes, at the card's rate. Its requests are free, and it verifies nothing.
func bmaptoolSeconds(b *testing.B, dir, image, loop string) float64 {
	written := func() float64 {
		stat, err := os.ReadFile("/sys/block/" + filepath.Base(loop) + "/stat")
		must(b, err)
		return field(strings.Fields(string(stat))[writtenSectorsInSysStat], "") * sectorSize
	}
	before := written()
	shell(b, dir, fmt.Sprintf("exec bmaptool copy --no-verify --bmap %[1]s.bmap %[1]s %[2]s", image, loop))
	bytes := written() - before
	fmt.Printf("bmaptool: %.1f s, %.0f MiB written\n", bytes/cardWrites, bytes/mib)
	return bytes / cardWrites
}

// firstBoot does to card what a first boot does: root grows, files all over it change, and logs are added.
const firstBoot = `
echo ', +' | sfdisk -q -N 2 card
set -- $(partx -go start card)
root=$(losetup --find --show --offset $(($2 * 512)) card); trap 'losetup -d $root; umount mnt' EXIT
resize2fs -f $root; mkdir -p mnt; mount $root mnt
find mnt -type f | awk 'NR % 20 == 0' | xargs -d '\n' touch
for log in $(seq 32); do head -c 1M /dev/urandom >mnt/var/log-$log; sync mnt/var/log-$log; done`

// BenchmarkFlashSlowCard needs one round only, as its time is nearly all the model's.
func BenchmarkFlashSlowCard(b *testing.B) {
	labtest.Tool(b, "bmaptool")
	dir := workspace(b)
	in := func(name string) string { return filepath.Join(dir, name) }
	// The previous build has another k3s and another config.
	shell(b, dir, build("base.img")+" -o previous.img")
	shell(b, dir, "dd if=/dev/urandom of=k3s bs=1M seek=1 count=$(($(stat -c %s k3s) / 1048576 - 1)) conv=notrunc; "+
		"echo 'timezone: Europe/Oslo' >>prole.yaml; "+build("base.img")+" -o next.img")
	must(b, os.Rename(flashtest.Noise(b, cardSize), in("card")))
	shell(b, dir, fmt.Sprint("truncate -s ", cardSize, " peer"))
	peer := bmaptoolSeconds(b, dir, "next.img", flashtest.Loop(b, in("peer")))

	b.Run("other data", func(b *testing.B) {
		ours := flashSlowly(b, "flash", in("next.img"), in("card"), flash.Options{})
		blind := flashSlowly(b, "without comparing", in("next.img"), in("card"), flash.Options{SkipCompare: true})
		fmt.Printf("%.2f times writing without comparing\n", ours/blind)
	})
	for _, image := range []string{"next.img", "next.img.zst", "next.img.xz"} {
		b.Run("previous build, "+image, func(b *testing.B) {
			shell(b, dir, "[ -e "+image+" ] || "+build("base.img")+" -o "+image)
			shell(b, dir, "./prole-image flash --yes --no-verify previous.img card"+firstBoot)
			fmt.Printf("%.2f times bmaptool\n", flashSlowly(b, "flash", in(image), in("card"), flash.Options{})/peer)
		})
	}
}
