// Package cmd_test holds the rules of what may import what.
package cmd_test

import (
	"os"
	"os/exec"
	"path"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/prole-image/prole-image/"

// goList lists packages as they are on Linux, where all of them build.
func goList(t *testing.T, args ...string) []string {
	t.Helper()
	cmd := exec.Command("go", append([]string{"list"}, args...)...)
	cmd.Env = append(os.Environ(), "GOOS=linux")
	out, err := cmd.Output()
	if err != nil {
		t.Fatal(err)
	}
	return strings.Fields(string(out))
}

// Imports point one way: a package may use those of its own layer and of later ones.
// A directory stands for all below it that no other entry names.
var (
	operatorSide = []string{
		"cmd/prole-image packaging", "internal/cli", "imagebuild internal/operator", "internal/image",
		"internal/project",
	}
	nodeSide = []string{
		"cmd/prole-firstboot", "firstboot", "internal/node/command", "internal/node/update", "internal/node/shutdown",
		"internal/node/apply", "internal/node/member", "internal/node/service", "internal/node/uplink",
		"internal/node/system internal/node/apt", "internal/node/loop",
		"internal/node/health", "internal/node/api", "internal/node/state", "internal/node/host", "internal/node",
	}
	belowBoth = []string{"internal/provision", "units", "internal/shared", "boards discovery", "internal/lib"}
)

// layerOf is -1 for a package that is in none.
func layerOf(layers []string, pkg string) int {
	for ; pkg != "."; pkg = path.Dir(pkg) {
		names := func(layer string) bool { return slices.Contains(strings.Fields(layer), pkg) }
		if i := slices.IndexFunc(layers, names); i >= 0 {
			return i
		}
	}
	return -1
}

func TestImportsPointOneWay(t *testing.T) {
	const edges = `{{$from := .ImportPath}}{{range .Imports}}{{$from}}>{{.}} {{end}}`
	for _, edge := range goList(t, "-f", edges, module+"...") {
		from, to, ours := strings.Cut(strings.TrimPrefix(edge, module), ">"+module)
		if !ours || strings.HasPrefix(from, "internal/lab") || strings.HasSuffix(from, "test") {
			continue
		}
		if !slices.ContainsFunc([][]string{operatorSide, nodeSide}, func(side []string) bool {
			layers := slices.Concat(side, belowBoth)
			return layerOf(layers, from) >= 0 && layerOf(layers, from) <= layerOf(layers, to)
		}) {
			t.Errorf("%s may not import %s", from, to)
		}
	}
}

func TestWhatIsNeverLinked(t *testing.T) {
	const clientset = "k8s.io/client-go/kubernetes"
	for from, forbidden := range map[string][]string{
		"cmd/prole-image":     {clientset},
		"cmd/prole-firstboot": {clientset, "google.golang.org/grpc"},
		// The stand-in shares no code with the product, or it would agree with its mistakes.
		"internal/lab/standin": {module},
	} {
		for _, pkg := range goList(t, "-deps", module+from) {
			for _, prefix := range forbidden {
				if strings.HasPrefix(pkg, prefix) && pkg != module+from {
					t.Errorf("%s imports %s", from, pkg)
				}
			}
		}
	}
}

// What another module can import has to be kept in every later release, so a new package starts under internal.
func TestExportedPackages(t *testing.T) {
	var exported []string
	for _, pkg := range goList(t, "-f", `{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}`, module+"...") {
		if name := strings.TrimPrefix(pkg, module); !strings.HasPrefix(name, "internal/") {
			exported = append(exported, name)
		}
	}
	kept := []string{"boards", "discovery", "firstboot", "imagebuild", "units"}
	if !slices.Equal(exported, kept) {
		t.Errorf("other modules can import %q, want %q", exported, kept)
	}
}
