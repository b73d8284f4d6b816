//go:build linux && e2e

package bench

import (
	"cmp"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"text/tabwriter"

	"github.com/gofrs/flock"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lab/site"
)

const (
	mib     = 1 << 20
	rounds  = 3
	rootMiB = 2600
	used    = 1024 * mib
	payload = 95 * mib
)

// script is the usual way to do this by hand, as root, once out.img holds the base.
const script = `
set -- $(partx -go start out.img)
mkdir -p mnt; mount -o loop,offset=$(($2 * 512)) out.img mnt
install -D -t mnt/usr/local/bin k3s prole-firstboot-arm64
install -D prole.yaml mnt/etc/prole/node.yaml
umount mnt
mtype -i out.img@@$(($1 * 512)) ::cmdline.txt | sed 's/$/ cgroup_memory=1 cgroup_enable=memory/' >cmdline.txt
mcopy -o -i out.img@@$(($1 * 512)) cmdline.txt ::
sync out.img`

func build(base string) string {
	return "PROLE_NODE_BINARIES=. XDG_CACHE_HOME=$PWD/cache exec ./prole-image build --board rpi4 --k3s ./k3s " +
		"-o out.img --base " + base
}

// A contender's cache is emptied before each run, unless it is warm: then the one before it fills it.
type contender struct {
	name, script, peer string
	warm               bool
	// before is a script that is not timed.
	before string
}

func BenchmarkBuild(b *testing.B) {
	dir := workspace(b)
	race(b, dir, rounds, []contender{
		{name: "xz -d -T0", script: "xz -dc -T0 base.img.xz >out.img; sync out.img"},
		{name: "script, from xz", script: "xz -dc -T0 base.img.xz >out.img" + script},
		{name: "first build, no xz program", script: "PATH= " + build("base.img.xz"), peer: "script, from xz"},
		{name: "first build", script: build("base.img.xz"), peer: "script, from xz"},
		{name: "next build", script: build("base.img.xz"), peer: "script, from raw", warm: true},
		{name: "script, from raw", script: "cp --sparse=always base.img out.img" + script},
		{name: "sparse cp and sync", script: "cp --sparse=always base.img out.img; sync out.img"},
		{name: "build from raw", script: build("base.img"), peer: "script, from raw"},
	})
}

// BenchmarkBuildFromURL has a server that takes as long over the base as xz takes to unpack it.
func BenchmarkBuildFromURL(b *testing.B) {
	labtest.Tool(b, "curl")
	dir := workspace(b)
	const unpack, version = "xz -dc -T0 base.img.xz >out.img; sync out.img", "v1.36.4+k3s1"
	base, err := os.ReadFile(filepath.Join(dir, "base.img.xz"))
	must(b, err)
	k3s, err := os.ReadFile(filepath.Join(dir, "k3s"))
	must(b, err)
	vendors := site.New(b)
	url := vendors.Base("raspios-trixie", "rpi4", base)
	vendors.K3s(version, site.K3sFiles{Arch: "arm64", Binary: k3s})
	vendors.Channel("stable", version)
	vendors.Limit(float64(len(base)) / shell(b, dir, unpack).seconds)

	curl := func(url string) string {
		return "curl -fsS -o out.img " + vendors.URL + strings.TrimPrefix(url, "https:/") + "; sync out.img"
	}
	race(b, dir, rounds, []contender{
		{name: "xz -d -T0", script: unpack},
		{name: "download", script: curl(url)},
		{name: "download k3s", script: curl("https://release-assets.githubusercontent.com/" + version + "/k3s-arm64")},
		{name: "first build from a URL", peer: "xz -d -T0 or download or download k3s",
			script: "rm -f prole.lock; PROLE_MIRROR=" + vendors.URL + " " + build(url) + " --k3s stable"},
	})
}

func BenchmarkInspect(b *testing.B) {
	labtest.Tool(b, "zstd")
	dir := workspace(b)
	shell(b, dir, build("base.img")+" -o ours.img.xz")
	shell(b, dir, build("base.img")+" -o ours.img.zst")
	race(b, dir, rounds, []contender{
		{name: "xz -d -T0", script: "exec xz -dc -T0 ours.img.xz >/dev/null"},
		{name: "inspect .xz", script: "exec ./prole-image inspect ours.img.xz", peer: "xz -d -T0"},
		{name: "zstd -d", script: "exec zstd -dc ours.img.zst >/dev/null"},
		{name: "inspect .zst", script: "exec ./prole-image inspect ours.img.zst", peer: "zstd -d"},
	})
}

// Memory could grow with the packed data, or with the filesystem. Each is made ten times as large.
func BenchmarkBuildTenfold(b *testing.B) {
	dir := workspace(b)
	must(b, os.Rename(fixture.Build(b, fixture.RaspiOSTrixie, append(programs(b), fixture.RootMiB(10*rootMiB))...),
		filepath.Join(dir, "wide.img")))
	shell(b, dir, "for i in $(seq 10); do cat base.img.xz; done >long.img.xz")
	race(b, dir, 1, []contender{
		{name: "first build", script: build("base.img.xz")},
		{name: "first build, ten xz streams", script: build("long.img.xz"), peer: "first build"},
		{name: "build from raw", script: build("base.img")},
		{name: "build from raw, 26 GiB root", script: build("wide.img"), peer: "build from raw"},
	})
}

// race runs the contenders in turn, so that a slow minute hits them all, and reports each one's median.
func race(b *testing.B, dir string, rounds int, contenders []contender) {
	runs := map[string][]cost{}
	for range rounds {
		for _, c := range contenders {
			if !c.warm {
				must(b, os.RemoveAll(filepath.Join(dir, "cache")))
			}
			shell(b, dir, c.before+"\nrm -f out.img*; sync")
			runs[c.name] = append(runs[c.name], shell(b, dir, c.script))
		}
	}
	for _, costs := range runs {
		slices.SortFunc(costs, func(x, y cost) int { return cmp.Compare(x.seconds, y.seconds) })
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for _, c := range contenders {
		costs := runs[c.name]
		peak := slices.MaxFunc(costs, func(x, y cost) int { return cmp.Compare(x.mib, y.mib) }).mib
		fmt.Fprintf(table, "%s\t%.2f s\t(%.2f to %.2f)\t%.0f MiB\t",
			c.name, costs[rounds/2].seconds, costs[0].seconds, costs[rounds-1].seconds, peak)
		if c.peer != "" {
			// Of peers that are joined by "or", the slowest counts.
			peer := slices.MaxFunc(strings.Split(c.peer, " or "), func(x, y string) int {
				return cmp.Compare(runs[x][rounds/2].seconds, runs[y][rounds/2].seconds)
			})
			fmt.Fprintf(table, "%.2f times %q", costs[rounds/2].seconds/runs[peer][rounds/2].seconds, peer)
		}
		fmt.Fprintln(table)
	}
	must(b, table.Flush())
	b.ReportMetric(0, "ns/op")
}

// workspace returns a directory with the tool, a config, the payload, and the base both raw and packed.
func workspace(b *testing.B) string {
	labtest.Root(b)
	dir := b.TempDir()
	link := func(name, target string, err error) {
		must(b, err)
		must(b, os.Symlink(target, filepath.Join(dir, name)))
	}
	tool, err := lab.GoBuild("./cmd/prole-image", "amd64")
	link("prole-image", tool, err)
	node, err := lab.GoBuild("./cmd/prole-firstboot", "arm64")
	link("prole-firstboot-arm64", node, err)
	info, err := os.Stat(node)
	must(b, err)
	// k3s is mostly a compressed archive.
	k3s := make([]byte, payload-info.Size())
	_, _ = rand.NewChaCha8([32]byte{}).Read(k3s)
	copy(k3s, fixture.ELF("arm64"))
	must(b, os.WriteFile(filepath.Join(dir, "k3s"), k3s, 0o755))
	must(b, os.WriteFile(filepath.Join(dir, "prole.yaml"), []byte("version: 1\n"), 0o644))

	link("base.img.xz", packedBase(b), nil)
	shell(b, dir, "xz -dc -T0 base.img.xz >base.img")
	return dir
}

// packedBase takes minutes to make, so it is made once for all runs and checkouts.
func packedBase(b *testing.B) string {
	cache, err := lab.CacheDir()
	must(b, err)
	packed := filepath.Join(cache, "bench-base.img.xz")
	lock := flock.New(packed + ".lock")
	must(b, lock.Lock())
	defer lock.Close()
	if _, err := os.Stat(packed); err != nil {
		raw := fixture.Build(b, fixture.RaspiOSTrixie, append(programs(b), fixture.RootMiB(rootMiB))...)
		// The dictionary and the blocks are those of xz's default level, which the vendors use; the search is quicker.
		shell(b, cache, fmt.Sprintf("xz -c -T0 --block-size=24MiB --lzma2=preset=2,dict=8MiB '%s' >'%[2]s.new'; "+
			"mv '%[2]s.new' '%[2]s'", raw, packed))
	}
	return packed
}

// programs fills a base with real files, from the lab's tools and the Go distribution.
func programs(b *testing.B) (files []fixture.Option) {
	cache, err := lab.CacheDir()
	must(b, err)
	goroot, err := exec.Command("go", "env", "GOROOT").Output()
	must(b, err)
	left := used
	for _, root := range []string{
		filepath.Join(cache, "guest"), strings.TrimSpace(string(goroot)), filepath.Join(cache, "tools"),
	} {
		must(b, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err != nil || !entry.Type().IsRegular() || left <= 0 {
				return err
			}
			data, err := os.ReadFile(path)
			data = data[:min(len(data), left)]
			left -= (len(data) + 4095) &^ 4095
			files = append(files, fixture.File(fmt.Sprintf("/usr/lib/filler/%d/%d", len(files)/100, len(files)),
				string(data)))
			return err
		}))
	}
	if left > 0 {
		b.Fatalf("the base is %d MiB short of its content", left/mib)
	}
	return files
}
