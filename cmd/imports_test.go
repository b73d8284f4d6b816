// Package cmd_test holds the rules of what may import what.
package cmd_test

import (
	"os"
	"os/exec"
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

func TestImportRules(t *testing.T) {
	for from, forbidden := range map[string][]string{
		"cmd/prole-image":     {module + "firstboot", module + "internal/node", module + "internal/lab", "k8s.io/client-go/kubernetes"},
		"cmd/prole-firstboot": {module + "imagebuild", module + "internal/image", module + "internal/lab", "k8s.io/client-go/kubernetes"},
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
